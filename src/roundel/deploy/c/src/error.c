/* Formats error messages. */
#include "base.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

NNFW_STATUS roundel_fail(Error *error, NNFW_STATUS status, const char *format, ...) {
  char text[NNFW_MAX_ERROR_LENGTH];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  if (error) strcpy(error->text, text);
  if (!error || !error->quiet) dprintf(2, "roundel: %s\n", text);
  return status;
}

NNFW_STATUS roundel_out_of_memory(Error *error) {
  return roundel_fail(error, NNFW_STATUS_OUT_OF_MEMORY, "the model needs more memory than is free");
}

void roundel_append(char *text, size_t size, const char *format, ...) {
  size_t used = strlen(text);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text + used, size - used, format, arguments);
  va_end(arguments);
}
