"""Prints the instructions per element in the main loops of a planar group norm, for any target.

python tests/helpers/loop_lengths.py ARM     (or APPLE or AVX2)
"""

import re
import sys

import cases
import other_targets

CALLS = [
    *((None, dtype) for dtype in ("float32", "float16", "bfloat16")),
    *((activation, "float32") for activation in ("silu", "gelu")),
]
SWEEPS = "deviations", "normalize", "gradient_sums", "input_gradient"


def longest_loop(assembly):
    """The instructions of the longest block that jumps to its own start: the unrolled loop."""
    _, *parts = re.split(r"^(\S+):.*\n", assembly, flags=re.MULTILINE)
    loops = [[]]
    for label, block in zip(parts[::2], parts[1::2], strict=True):
        lines = re.findall(r"^\t([a-z].*)", block, re.MULTILINE)
        last_words = [line.split()[-1] for line in lines]
        if label in last_words:
            loops.append(lines[: last_words.index(label) + 1])
    return max(loops, key=len)


def product_loop(sample):
    """The inner loop of a convolution's matrix product."""
    import convolution_shares

    from normkit._cpu import compiler, layout, target

    units = compiler.units(layout.variant_of(convolution_shares.run_for(sample, threads=1)))
    (unit,) = [each for each in units if each and ".multiply-" in each.name]
    return longest_loop(target.machine().emit_assembly(compiler.optimized(unit)))


def main(name):
    other_targets.compile_for(getattr(other_targets, name))
    from normkit._cpu import compiler, target
    from normkit._cpu.simd import sweeps

    elements = sweeps.UNROLL * target.VECTOR_BITS // 32
    for activation, dtype in CALLS:
        case = cases.group_norm((2, 64, 99), 32, activation)  # Small groups take no pipeline.
        for variant in other_targets.each_variant([(case, dtype)]):
            for unit in filter(None, compiler.units(variant)):
                label = unit.name.rpartition("-")[0]
                if label.endswith(SWEEPS):
                    assembly = target.machine().emit_assembly(compiler.optimized(unit))
                    length = len(longest_loop(assembly))
                    print(f"{dtype:<9}{activation or '':<5}{label:<34}{length / elements:5.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
