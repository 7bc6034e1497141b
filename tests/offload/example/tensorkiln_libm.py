"""A back end that hands tanh and erf to the C library."""

import math

from tensorkiln.offload import Backend, Code, Match, Region, SharedLibrary, anything, op

LOOP = """
declare float @{function}(float)

define internal i64 @run(ptr %state, ptr %tensors, i64 %threads) {{
entry:
  %x = load ptr, ptr %tensors
  %y.at = getelementptr ptr, ptr %tensors, i64 1
  %y = load ptr, ptr %y.at
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %from = getelementptr float, ptr %x, i64 %i
  %to = getelementptr float, ptr %y, i64 %i
  %element = load float, ptr %from
  %result = call float @{function}(float %element)
  store float %result, ptr %to
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, {size}
  br i1 %more, label %loop, label %done
done:
  ret i64 0
}}
"""


class Libm(Backend):
    merges = False

    def __init__(self, target):
        super().__init__(target)
        self.patterns = {"tanhf": op("tanh", anything("x")), "erff": op("erf", anything("x"))}

    def decline(self, match: Match) -> str | None:
        dtype = match.named["x"].dtype
        return None if dtype == "float32" else f"it takes float32, not {dtype}"

    def generate(self, region: Region) -> Code:
        (match,) = region.matches
        size = math.prod(match.result.shape)
        return Code(run="run", llvm_ir=LOOP.format(function=match.pattern, size=size))

    def shared_libraries(self):
        return [SharedLibrary("libm.so.6", "Install the GNU C library.")]
