"""What the kernels need to know about the CPU that they are compiled for."""

from dataclasses import dataclass
from functools import cached_property

import llvmlite.binding as llvm
from numba.core.registry import cpu_target

from atom_hf.engine.layout import GROUP

DOT_PRODUCT = """
define i32 @dot(<16 x i8> %a, <16 x i8> %b) {
  %wide_a = sext <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
"""


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # as in "+avx2,-avx512f"

    @property
    def lanes(self) -> int:
        """32-bit values in a register."""
        return 16 if self._has("avx512bw") else 8 if self._has("avx2") else 4

    @property
    def has_vnni(self) -> bool:
        return self._has("avx512vnni" if self.lanes == 16 else "avxvnni")

    @cached_property
    def has_sdot(self) -> bool:
        """LLVM's list of an Arm host's features is incomplete, so this sees what it would emit."""
        return self.triple.startswith(("aarch64", "arm64")) and "sdot" in self.assembly(DOT_PRODUCT)

    @property
    def weight_offset(self) -> int:
        """Added to int8 weights, since x86 multiplies unsigned bytes by signed ones."""
        return 0 if self.has_sdot else 128

    @property
    def input_bytes(self) -> int:
        """Of a group of int8 inputs. With no dot product of bytes, they are stored in 16 bits."""
        return GROUP if self.has_vnni or self.has_sdot else 2 * GROUP

    def assembly(self, module: str) -> str:
        """Of LLVM IR."""
        machine = llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features
        )
        return machine.emit_assembly(llvm.parse_assembly(module))

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


HOST = Target(*cpu_target.target_context.codegen().magic_tuple())
WEIGHT_OFFSET, INPUT_BYTES = HOST.weight_offset, HOST.input_bytes
