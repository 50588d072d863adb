// From the option structs of omni.h to the runtime's.
#pragma once

#include "capi/boundary.h"
#include "session/options.h"

namespace omni::capi {

SessionOptions to_session_options(const omni_session_options* given, const omni_model& model);
ReplyOptions to_reply_options(const omni_reply_options* given);

}  // namespace omni::capi
