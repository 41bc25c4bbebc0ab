/* Defines the hooks that instrumented code calls, as weak symbols that the user can override. */
#include "harness.h"

#ifdef __ELF__

#define HOOK __attribute__((weak)) UNINSTRUMENTED
#define EMPTY_HOOK(name) \
  HOOK void name(void) {}

/* -finstrument-functions */
HOOK void __cyg_profile_func_enter(void *function, void *caller) { (void)function, (void)caller; }
HOOK void __cyg_profile_func_exit(void *function, void *caller) { (void)function, (void)caller; }
EMPTY_HOOK(__cyg_profile_func_enter_bare)

/* -fsanitize-coverage=trace-pc */
EMPTY_HOOK(__sanitizer_cov_trace_pc)

/* An operating system's libraries have the rest. */
#if !__STDC_HOSTED__

/* -fstack-protector and its variants */
__attribute__((weak)) uintptr_t __stack_chk_guard = 0x9E3779B9u;
HOOK void __stack_chk_fail(void) { __builtin_trap(); }

/* --coverage, by GCC and by Clang. The counts are kept, and never written out. */
EMPTY_HOOK(__gcov_init)
EMPTY_HOOK(__gcov_exit)
EMPTY_HOOK(__gcov_merge_add)
EMPTY_HOOK(llvm_gcov_init)
EMPTY_HOOK(llvm_gcda_start_file)
EMPTY_HOOK(llvm_gcda_emit_function)
EMPTY_HOOK(llvm_gcda_emit_arcs)
EMPTY_HOOK(llvm_gcda_summary_info)
EMPTY_HOOK(llvm_gcda_end_file)

/* -pg */
EMPTY_HOOK(mcount)
EMPTY_HOOK(_mcount)

#ifdef __arm__
/* Its caller pushes lr, which it must pop back without changing r0 to r3. */
__asm__(".pushsection .text.__gnu_mcount_nc, \"ax\", %progbits\n"
        ".weak __gnu_mcount_nc\n.thumb_func\n__gnu_mcount_nc:\n"
        "mov ip, lr\npush {r0}\nldr r0, [sp, #4]\nmov lr, r0\npop {r0}\nadd sp, #4\nbx ip\n"
        ".popsection");

/* -funwind-tables and -fexceptions. Nothing unwinds, and the tables are discarded. */
EMPTY_HOOK(__aeabi_unwind_cpp_pr0)
EMPTY_HOOK(__aeabi_unwind_cpp_pr1)
#endif

#endif
#endif
