from . import blocks as blocks
from . import gpu as gpu
from . import loading as loading
from . import media as media
from . import planning as planning
from . import runtime as runtime
from . import text as text
