// RUN: ir-opt %s --split-input-file --verify-diagnostics

!t = !torch.tensor<[4], f32, "cpu">
func.func @main(%x: !t, %y: !t) -> !t {
  mem.free(%y)
  mem.free(%x)
  // expected-error@below {{prim.exp uses a value after mem.free}}
  %0 = prim.exp(%x) : !t
  func.return %0 : !t
}

// -----

!t = !torch.tensor<[4], f32, "cpu">
func.func @main() {
  // expected-error@below {{mem.alloc gives a dense tensor}}
  %0 = mem.alloc([0]) : !t
  func.return
}

// -----

!t = !torch.tensor<[4], f32, "cpu">
func.func @main(%x: !t) -> !t {
  // expected-error@below {{values that the function returns}}
  mem.hand_over([%x], [1])
  func.return %x : !t
}

// -----

!t = !torch.tensor<[4], f32, "cpu">
func.func @main(%x: !t) -> !t {
  %0 = mem.reuse(%x, [1]) : !t
  // expected-error@below {{a buffer can reuse only the operand that fusion.overwrites names}}
  %1 = fusion.launch(@k, [%x], outs = [%0]) {torch.strides = #torch.literal<[[1], none]>, torch.result_strides = #torch.literal<[[1]]>} : !t
  func.return %1 : !t
}
fusion.kernel(@k, strides = [[1]], result_strides = [[1]]) {
^bb0(%x: !t):
  %0 = prim.exp(%x) : !t
  fusion.yield(%0)
} {
^bb0:
}
