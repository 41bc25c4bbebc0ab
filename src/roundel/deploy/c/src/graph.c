/* Keeps each graph's shapes, and offers them to its programs in turn until one accepts them. */
#include "session.h"

#include <string.h>

Graph *roundel_graph_of(nnfw_session *session, const EntryPoint *entry) {
  FOR_EACH(Graph, graph, session->graphs) {
    if (graph->entry->graph == entry->graph) return graph;
  }
  return NULL;
}

static void declare_shape(Tensor *tensor) {
  memcpy(tensor->shape, tensor->port->shape.items, tensor->port->shape.count * sizeof(int64_t));
}

static bool create_tensors(Graph *graph, Side side, Region *region) {
  size_t count = graph->entry->ports[side].count;
  if (!(graph->tensors[side].items = roundel_allocate(region, count, sizeof(Tensor)))) return false;
  graph->tensors[side].count = count;
  const Port *port = graph->entry->ports[side].items;
  FOR_EACH(Tensor, tensor, graph->tensors[side]) {
    tensor->port = port++;
    tensor->shape = roundel_allocate(region, tensor->port->shape.count, sizeof(int64_t));
    if (!tensor->shape) return false;
    declare_shape(tensor);
  }
  return true;
}

NNFW_STATUS roundel_create_graph(Graph *graph, const EntryPoint *entry, Region *region,
                                 Error *error) {
  graph->entry = entry;
  bool is_made = create_tensors(graph, INPUTS, region) && create_tensors(graph, OUTPUTS, region);
  return is_made ? OK : roundel_out_of_memory(error);
}

NNFW_STATUS roundel_create_graphs(nnfw_session *session) {
  Package *package = &session->runtime.package;
  Region *region = &package->region;
  session->graphs.items = roundel_allocate(region, package->entry_points.count, sizeof(Graph));
  if (!session->graphs.items) return roundel_out_of_memory(&session->error);
  FOR_EACH(const EntryPoint, entry, package->entry_points) {
    if (roundel_graph_of(session, entry)) continue;
    Graph *graph = session->graphs.items + session->graphs.count++;
    TRY(roundel_create_graph(graph, entry, region, &session->error));
  }
  return OK;
}

void roundel_free_tensors(Graph *graph) {
  for (Side side = INPUTS; side <= OUTPUTS; side++) {
    FOR_EACH(Tensor, tensor, graph->tensors[side]) {
      roundel_free_buffer(&tensor->staging);
      roundel_free_buffer(&tensor->halfway);
      roundel_free_buffer(&tensor->own);
    }
  }
}

NNFW_STATUS roundel_load_programs(Graph *graph, Runtime *runtime, size_t threads, Error *error) {
  const InstructionSet *set = runtime->instruction_set;
  graph->programs.items =
      roundel_allocate(&runtime->package.region, set->programs.count, sizeof(Program));
  if (!graph->programs.items) return roundel_out_of_memory(error);
  FOR_EACH(const ProgramLink, link, set->programs) {
    if (link->graph != graph->entry->graph || link->threads != threads) continue;
    Program *program = graph->programs.items + graph->programs.count++;
    TRY(roundel_load_program(program, runtime, graph->entry, link->program, error));
  }
  return graph->programs.count ? OK : roundel_damaged(error, "a graph has no program");
}

void roundel_unload_programs(Graph *graph) {
  FOR_EACH(Program, program, graph->programs) roundel_unload_program(program);
  graph->programs.count = 0;
  graph->ready = NULL;
}

const Tensor *roundel_unsized_input(const Graph *graph) {
  FOR_EACH(const Tensor, input, graph->tensors[INPUTS]) {
    for (size_t axis = 0; axis < input->port->shape.count; axis++) {
      if (input->shape[axis] < 0) return input;
    }
  }
  return NULL;
}

void roundel_forget_shapes(Graph *graph) {
  graph->ready = NULL;
  FOR_EACH(Tensor, output, graph->tensors[OUTPUTS]) {
    declare_shape(output);
    output->result = NULL;
  }
}

void roundel_read_output_shapes(Graph *graph, bool data_sized) {
  const Program *program = graph->ready;
  const int64_t *dims = program->table + program->stored.first_input_dim_slot;
  const int64_t *is_data_sized = program->stored.data_sized_outputs.items;
  FOR_EACH(const Tensor, input, graph->tensors[INPUTS]) dims += input->port->shape.count;
  FOR_EACH(Tensor, output, graph->tensors[OUTPUTS]) {
    size_t rank = output->port->shape.count;
    if ((*is_data_sized++ != 0) == data_sized) memcpy(output->shape, dims, rank * sizeof *dims);
    dims += rank;
  }
}

static NNFW_STATUS refuse(const Graph *graph, const char *reason, Error *error) {
  char shapes[512] = "";
  FOR_EACH(const Tensor, input, graph->tensors[INPUTS]) {
    roundel_append(shapes, sizeof shapes, *shapes ? ", [" : "[");
    for (size_t axis = 0; axis < input->port->shape.count; axis++) {
      long long size = input->shape[axis];
      roundel_append(shapes, sizeof shapes, axis ? ", %lld" : "%lld", size);
    }
    roundel_append(shapes, sizeof shapes, "]");
  }
  return FAIL(error, "the model cannot take inputs of shape %s: %s", shapes, reason);
}

NNFW_STATUS roundel_prepare_graph(Graph *graph, Error *error) {
  if (graph->ready) return OK;
  const Tensor *unsized = roundel_unsized_input(graph);
  if (unsized) {
    return FAIL(error,
                "input '%s' has a dynamic axis; give its size with nnfw_set_input_tensorinfo",
                unsized->port->name);
  }
  FOR_EACH(const Tensor, input, graph->tensors[INPUTS]) {
    if (roundel_model_bytes(input) > PTRDIFF_MAX) return refuse(graph, "they are too large", error);
  }
  FOR_EACH(Program, program, graph->programs) {
    int64_t *dims = program->table + program->stored.first_input_dim_slot;
    FOR_EACH(const Tensor, input, graph->tensors[INPUTS]) {
      memcpy(dims, input->shape, input->port->shape.count * sizeof *dims);
      dims += input->port->shape.count;
    }
    int32_t status = program->prepare(program->table);
    if (status == SHAPES_REFUSED) continue;
    if (status) return roundel_run_failed(program, status, error);
    graph->ready = program;
    roundel_read_output_shapes(graph, false);
    return OK;
  }
  return refuse(graph, roundel_refusal(graph->programs.items + graph->programs.count - 1), error);
}
