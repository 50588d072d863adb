#include "gguf/quantize.h"
