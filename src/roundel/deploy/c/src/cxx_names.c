/* ONE's internal header has no `extern "C"`, so programs built with it ask for mangled names. */
#include "base.h"

/* How the Itanium C++ ABI writes size_t. */
#if SIZE_MAX > UINT32_MAX
#define SIZE_T "m"
#else
#define SIZE_T "j"
#endif

#define MANGLED(name, mangled, parameters, arguments)                                          \
  __attribute__((visibility("default"))) NNFW_STATUS cxx_##name parameters __asm__(mangled); \
  NNFW_STATUS cxx_##name parameters { return name arguments; }

MANGLED(nnfw_set_config, "_Z15nnfw_set_configP12nnfw_sessionPKcS2_",
        (nnfw_session *session, const char *key, const char *value), (session, key, value))
MANGLED(nnfw_get_config, "_Z15nnfw_get_configP12nnfw_sessionPKcPc" SIZE_T,
        (nnfw_session *session, const char *key, char *value, size_t size),
        (session, key, value, size))
MANGLED(nnfw_get_output, "_Z15nnfw_get_outputP12nnfw_sessionjP15nnfw_tensorinfoPPKv",
        (nnfw_session *session, uint32_t index, nnfw_tensorinfo *info, const void **buffer),
        (session, index, info, buffer))
MANGLED(nnfw_load_circle_from_buffer, "_Z28nnfw_load_circle_from_bufferP12nnfw_sessionPh" SIZE_T,
        (nnfw_session *session, uint8_t *buffer, size_t size), (session, buffer, size))
MANGLED(nnfw_train_export_circleplus, "_Z28nnfw_train_export_circleplusP12nnfw_sessionPKc",
        (nnfw_session *session, const char *path), (session, path))
