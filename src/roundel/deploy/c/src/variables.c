/* Keeps the variables that last between runs, such as a recurrent layer's state or a KV cache. */
#include "program.h"

#include <stdlib.h>
#include <string.h>

struct Variable {
  struct Variable *next;
  StoredVariable stored;
  Buffer buffer;
};

static void initialize(struct Variable *variable) {
  Blob initial = variable->stored.initial;
  roundel_fill_buffer(&variable->buffer, variable->stored.fill);
  memcpy(variable->buffer.data, initial.data, initial.size);
}

void *roundel_variable(Variables *variables, const StoredVariable *stored) {
  for (struct Variable *known = *variables; known; known = known->next) {
    if (!strcmp(known->stored.key, stored->key) && known->stored.size == stored->size) {
      return known->buffer.data;
    }
  }
  struct Variable *variable = malloc(sizeof *variable);
  if (!variable) return NULL;
  *variable = (struct Variable){.next = *variables, .stored = *stored};
  if (!roundel_reserve_buffer(&variable->buffer, stored->size, false)) {
    free(variable);
    return NULL;
  }
  initialize(variable);
  *variables = variable;
  return variable->buffer.data;
}

void roundel_reset_variables(Variables variables) {
  for (struct Variable *variable = variables; variable; variable = variable->next) {
    initialize(variable);
  }
}

void roundel_free_variables(Variables *variables) {
  while (*variables) {
    struct Variable *first = *variables;
    *variables = first->next;
    roundel_free_buffer(&first->buffer);
    free(first);
  }
}
