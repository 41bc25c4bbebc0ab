"""The estimate of Cortex-M4 cycles, against sums worked out from the core's manual."""

import io

from roundel.firmware.verify import cycles
from roundel.firmware.verify.compare import verify
from tests.support.firmware import look_up, patched, rig_for

#: Assembly and its cycles. r0 points at the stack, and r1 is zero.
SEQUENCES = [
    ("smlad r2, r2, r3, r2; mla r2, r2, r3, r2; nop.w", 3),
    ("ldr r2, [r0]; ldrb.w r3, [r0, #1]; ldrsh r2, [r0, r1]; ldr r3, [sp]", 5),
    ("str r0, [r0]; ldr r2, [r0]; ldr r3, [r2]", 5),
    ("strb r2, [r0, #1]; str.w r2, [r0, #4]; str r2, [r0, r1]; str.w r2, [r0, r1, lsl #2]", 6),
    ("ldr r2, [r0]; str r2, [r0, r1]", 3),
    ("ldrd r2, r3, [r0]; strd r2, r3, [r0]; ldm.w r0, {r2, r3, r12}", 10),
    ("push {r2, r3, lr}; pop {r2, r3}; pop.w {lr}", 9),
    ("movs r2, #100; 1: subs r2, #1; bne 1b", 1 + 200 + 99 * 2),
    ("movs r2, #3; 1: subs r2, #1; bne.w 1b", 1 + 6 + 2 * 2),
    ("cbz r1, 1f; nop; 1: cbnz r1, 2f; nop; 2: b.w 3f; nop; 3:", 8),
    ("bl 1f; b 2f; 1: push {lr}; pop {pc}; 2:", 3 + 2 + 4 + 3),
    ("udiv r2, r2, r0; sdiv r2, r2, r0", 14),
    # QEMU splits this into several blocks.
    (".rept 1500; nop; .endr\\n", 1500),
    ("vldr s0, [r0]; vldr s1, [r0, #4]; vldm r0, {s0-s2}; vstr s0, [r0]", 9),
    ("vfma.f32 s0, s1, s2; vmla.f32 s3, s1, s2; vmul.f32 s0, s1, s2; vadd.f32 s3, s1, s2", 8),
    ("vadd.f32 s0, s1, s2; vmul.f32 s3, s0, s2; vcvt.s32.f32 s1, s3; vmov r2, s1", 7),
    ("vdiv.f32 s0, s1, s2; vsqrt.f32 s3, s1; vneg.f32 s0, s1; vabs.f32 s1, s0", 30),
]


def test_each_kind_of_instruction_takes_its_published_cycles():
    clobbers = ", ".join(
        f'"{r}"'
        for r in ["r0", "r1", "r2", "r3", "r12", "lr", "s0", "s1", "s2", "s3", "cc", "memory"]
    )
    lines = ["sub sp, #16", "mov r0, sp", "movs r1, #0"]

    def job(sequences):
        text = "; ".join([*lines, *(f"{code}; nop" for code, _ in sequences), "add sp, #16"])
        return patched(look_up(), "cortex-m4", f'__asm__ volatile("{text}" : : : {clobbers});')

    rig = rig_for("cortex-m4", "zig")
    without, with_all = (verify(rig, [job(s)], steps=True)[0] for s in ([], SEQUENCES))
    expected = sum(count + 1 for _, count in SEQUENCES)
    assert with_all.step_cycles[0] - without.step_cycles[0] == expected
    assert with_all.step_cycles[1:] == without.step_cycles[1:]


def test_a_withdrawn_block_is_not_counted_wherever_the_trace_is_cut(monkeypatch):
    def block(address):
        return b"Trace 0: 0x7f00 [00800400/%016x/00000110/ff200000] f\n" % address

    stop = b"Stopped execution of TB chain before 0x7f00 [00000020] f\n"
    trace = block(0x10) + block(0x20) + stop + block(0x20) + block(0x30)
    for size in range(1, len(trace) + 1):
        monkeypatch.setattr(cycles, "_CHUNK_BYTES", size)
        found = [int(a, 16) for chunk in cycles._blocks(io.BytesIO(trace)) for a in chunk]
        assert found == [0x10, 0x20, 0x30]
