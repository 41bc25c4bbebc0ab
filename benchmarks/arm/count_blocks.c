/* A QEMU plugin that counts how often each translation block runs during one call.

   Counting starts when the function ENTRY is entered, and ends when `main` resumes. The file that
   the plugin's one argument names (output=PATH) then gets a line for each block: its runs, its
   function, and each instruction as address:encoding. Build it with -DAPI_VERSION and -DENTRY. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Distributions do not ship QEMU's header, so the functions in use are declared here. */
struct tb;
struct insn;
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, struct tb *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct tb *, void (*)(unsigned, void *), int, void *);
size_t qemu_plugin_tb_n_insns(const struct tb *);
struct insn *qemu_plugin_tb_get_insn(const struct tb *, size_t);
uint64_t qemu_plugin_insn_vaddr(const struct insn *);
void *qemu_plugin_insn_haddr(const struct insn *);
size_t qemu_plugin_insn_size(const struct insn *);
const char *qemu_plugin_insn_symbol(const struct insn *);

int qemu_plugin_version = API_VERSION;

typedef struct Block {
  struct Block *next;
  const char *function;
  uint64_t runs;
  size_t length;
  struct { uint64_t address; uint32_t encoding; } instructions[];
} Block;

static Block *blocks;
static FILE *output;
static int is_counting;

static void count(unsigned cpu, void *block) { ((Block *)block)->runs += is_counting; }

static void start(unsigned cpu, void *block) {
  is_counting = 1;
  count(cpu, block);
}

static void stop(unsigned cpu, void *unused) {
  if (!is_counting) return;
  is_counting = 0;
  for (Block *block = blocks; block; block = block->next) {
    if (!block->runs) continue;
    fprintf(output, "%" PRIu64 " %s", block->runs, block->function);
    for (size_t i = 0; i < block->length; i++) {
      fprintf(output, " %" PRIx64 ":%" PRIx32, block->instructions[i].address,
              block->instructions[i].encoding);
    }
    fputc('\n', output);
    block->runs = 0;
  }
  fflush(output);
}

static void translated(uint64_t id, struct tb *tb) {
  size_t length = qemu_plugin_tb_n_insns(tb);
  Block *block = calloc(1, sizeof *block + length * sizeof *block->instructions);
  const char *symbol = qemu_plugin_insn_symbol(qemu_plugin_tb_get_insn(tb, 0));
  *block = (Block){blocks, symbol && *symbol ? symbol : "?", 0, length};
  blocks = block;
  for (size_t i = 0; i < length; i++) {
    struct insn *insn = qemu_plugin_tb_get_insn(tb, i);
    void *code = qemu_plugin_insn_haddr(insn);
    block->instructions[i].address = qemu_plugin_insn_vaddr(insn);
    if (code) memcpy(&block->instructions[i].encoding, code, qemu_plugin_insn_size(insn));
  }
  void (*action)(unsigned, void *) = count;
  if (!strcmp(block->function, ENTRY)) action = start;
  if (!strcmp(block->function, "main")) action = stop;
  qemu_plugin_register_vcpu_tb_exec_cb(tb, action, 0, block);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
  if (argc != 1 || !(output = fopen(argv[0] + strlen("output="), "w"))) return 1;
  qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
  return 0;
}
