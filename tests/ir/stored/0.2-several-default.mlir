!f32_3x4_grad = !torch.tensor<[3, 4], f32, "cpu", grad>
!f32_4x4_grad = !torch.tensor<[4, 4], f32, "cpu", grad>
!f32_4 = !torch.tensor<[4], f32, "cpu">
!f32_4x3_grad = !torch.tensor<[4, 3], f32, "cpu", grad>
!f32_0d_grad = !torch.tensor<[], f32, "cpu", grad>
!f32_3x4 = !torch.tensor<[3, 4], f32, "cpu">
!f32_0d = !torch.tensor<[], f32, "cpu">
!f32_4x4 = !torch.tensor<[4, 4], f32, "cpu">
!f32_1x1 = !torch.tensor<[1, 1], f32, "cpu">
!f32_4x3 = !torch.tensor<[4, 3], f32, "cpu">
!f32_1x4 = !torch.tensor<[1, 4], f32, "cpu">
!i64_static = !torch.scalar<i64, static>
builtin.module attributes {torch.version = "0.2", mem.bufferized} {
  func.func @main(%arg0: !f32_3x4_grad, %arg1: !f32_4x4_grad, %arg2: !f32_4) -> (!f32_3x4_grad, !f32_4x3_grad, !f32_0d_grad) {
    %0 = torch.tape(@reference, [%arg0, %arg1, %arg2]) {torch.checkpoint = 0 : i64} : !torch.tape
    %1, %2, %3, %4, %5, %6, %7 = torch.call(@forward, [%arg0, %arg1, %arg2]) {torch.checkpoint = 0 : i64} : !f32_4, !f32_3x4, !f32_0d, !f32_3x4, !f32_4x4, !f32_3x4, !f32_3x4
    %8 = torch.attach(@backward, [%2], [%arg0, %arg1], [%4, %5, %6, %7], tape = %0, own_results = [0]) {torch.checkpoint = 0 : i64} : !f32_3x4_grad
    mem.free(%arg1, %2, %5)
    %9 = torch.attach(@backward1, [%3], [%8, %arg0], [%4, %6, %7], tape = %0, at = 3) {torch.checkpoint = 0 : i64} : !f32_0d_grad
    mem.free(%arg0, %0, %3, %4, %6, %7)
    mem.commit()
    %10 = torch.write_back(%arg2, %1) : !f32_4
    %11 = torch.alias(%8, "aten.t.default") : !f32_4x3_grad
    func.return %8, %11, %9 : !f32_3x4_grad, !f32_4x3_grad, !f32_0d_grad
  }
  func.func @forward(%arg0: !f32_3x4 {torch.saved}, %arg1: !f32_4x4 {torch.saved}, %arg2: !f32_4) -> (!f32_4, !f32_3x4, !f32_0d, !f32_3x4, !f32_4x4, !f32_3x4, !f32_3x4) {
    %0 = torch.aten.mm.default(%arg0, %arg1) {torch.checkpoint = 0 : i64} : !f32_3x4
    %1 = mem.alloc([4, 1]) : !f32_3x4
    %2 = mem.alloc([4, 1]) : !f32_3x4
    %3 = mem.alloc([1]) : !f32_4
    %4 = mem.alloc([1, 1]) : !f32_1x1
    %5, %6, %7, %8 = fusion.launch(@fused_tanh_exp_sum_add_mul_0, [%0, %arg2, %arg0],
        outs = [%1, %2, %3, %4]) {torch.strides = #torch.literal<[[4, 1], [1], [4, 1], none, none,
        none, none]>, torch.result_strides = #torch.literal<[[4, 1], [4, 1], [1], [1, 1]]>}
        : !f32_3x4, !f32_3x4, !f32_4, !f32_1x1
    mem.free(%arg2, %0, %1, %2, %3, %4)
    %9 = torch.result(%6, strides = [4, 1], saved = true) : !f32_3x4
    %10 = prim.reshape(%8, []) : !f32_0d
    mem.free(%8)
    %11 = torch.result(%10, strides = []) : !f32_0d
    mem.free(%10)
    %12 = torch.result(%7) : !f32_4
    mem.free(%7)
    func.return %12, %9, %11, %5, %arg1, %arg0, %6 : !f32_4, !f32_3x4, !f32_0d, !f32_3x4, !f32_4x4, !f32_3x4, !f32_3x4
  }
  func.func @backward(
    %0: !f32_3x4,
    %arg1: !f32_4x4 {torch.shared},
    %arg0: !f32_3x4 {torch.shared},
    %1: !f32_3x4 {torch.shared},
    %grad: !f32_3x4
  ) -> (!f32_3x4, !f32_4x4) {
    mem.free(%1)
    %2 = mem.alloc([4, 1]) : !f32_3x4
    %3 = fusion.launch(@fused_exp_mul_sub_0, [%0, %grad], outs = [%2]) {torch.strides = #torch.literal<[[4, 1], [4, 1], none]>, torch.result_strides = #torch.literal<[[4, 1]]>} : !f32_3x4
    mem.free(%0, %grad, %2)
    %4 = prim.permute(%arg1, [1, 0]) : !f32_4x4
    mem.free(%arg1)
    %5 = torch.aten.mm.default(%3, %4) : !f32_3x4
    mem.free(%4)
    %6 = prim.permute(%arg0, [1, 0]) : !f32_4x3
    mem.free(%arg0)
    %7 = torch.aten.mm.default(%6, %3) : !f32_4x4
    mem.free(%3, %6)
    func.return %5, %7 : !f32_3x4, !f32_4x4
  }
  func.func @backward1(
    %0: !f32_3x4,
    %arg0: !f32_3x4 {torch.shared},
    %1: !f32_3x4 {torch.shared},
    %grad: !f32_0d
  ) -> (!f32_3x4, !f32_3x4) {
    mem.free(%1)
    %2 = mem.alloc([4, 1]) : !f32_3x4
    %3 = fusion.launch(@fused_exp_mul_0, [%0, %grad], outs = [%2]) {torch.strides = #torch.literal<[[4, 1], [], none]>, torch.result_strides = #torch.literal<[[4, 1]]>} : !f32_3x4
    mem.free(%0, %2)
    %4 = mem.alloc([4, 1]) : !f32_3x4
    %5 = fusion.launch(@fused_mul_0, [%grad, %arg0], outs = [%4]) {torch.strides = #torch.literal<[[], [4, 1], none]>, torch.result_strides = #torch.literal<[[4, 1]]>} : !f32_3x4
    mem.free(%arg0, %grad, %4)
    func.return %5, %3 : !f32_3x4, !f32_3x4
  }
  func.func @reference(%0: !f32_3x4_grad, %1: !f32_4x4_grad, %2: !f32_4) -> (!f32_3x4_grad, !f32_3x4_grad, !f32_4x4_grad, !f32_0d_grad, !f32_3x4_grad, !f32_3x4_grad) attributes {torch.reference} {
    %3 = torch.aten.alias.default(%0) : !f32_3x4_grad
    %4 = torch.aten.alias.default(%1) : !f32_4x4_grad
    %5 = torch.aten.mm.default(%3, %4) {torch.checkpoint = 0 : i64} : !f32_3x4_grad
    %6 = torch.aten.tanh.default(%5) {torch.checkpoint = 0 : i64} : !f32_3x4_grad
    %7 = torch.aten.exp.default(%6) : !f32_3x4_grad
    %8 = torch.aten.alias.default(%7) : !f32_3x4_grad
    %9 = torch.aten.alias.default(%0) : !f32_3x4_grad
    %10 = torch.aten.mul.Tensor(%8, %9) : !f32_3x4_grad
    %11 = torch.aten.sum.default(%10) : !f32_0d_grad
    func.return %7, %3, %4, %11, %8, %9 : !f32_3x4_grad, !f32_3x4_grad, !f32_4x4_grad, !f32_0d_grad, !f32_3x4_grad, !f32_3x4_grad
  }
  fusion.kernel(@fused_tanh_exp_sum_add_mul_0, strides = [[4, 1], [1], [4, 1]], result_strides = [[4, 1], [4, 1], [1], [1, 1]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !f32_3x4, %1: !f32_4, %2: !f32_3x4):
    %3 = prim.tanh(%0) {torch.checkpoint = 0 : i64} : !f32_3x4
    %4 = prim.exp(%3) : !f32_3x4
    %5 = prim.sum(%4, [0]) : !f32_1x4
    %6 = prim.reshape(%5, [4]) : !f32_4
    %7 = prim.add(%1, %6) : !f32_4
    %8 = prim.mul(%4, %2) : !f32_3x4
    %9 = prim.sum(%8, [0, 1]) : !f32_1x1
    fusion.yield(%3, %4, %7, %9)
  } {
    loop.kernel() {
    ^bb0(
      %in0: !loop.buffer<f32>,
      %in1: !loop.buffer<f32>,
      %in2: !loop.buffer<f32>,
      %out0: !loop.buffer<f32>,
      %out1: !loop.buffer<f32>,
      %out2: !loop.buffer<f32>,
      %out3: !loop.buffer<f32>
    ):
      %team = loop.team(1, 16, 32768) : !loop.value<index>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %10, %11 = loop.share(1, %thread, %team) : !loop.value<index>, !loop.value<index>
        loop.parallel(1, start = %10, stops = [%11]) {
        ^bb0(%row: !loop.value<index>):
          %total = loop.parallel(12, reductions = ["sum"]) : !loop.value<f64> {
          ^bb0(%i: !loop.value<index>):
            %12 = loop.load(%in0, %i) : !loop.value<f32>
            %13 = loop.tanh(%12) : !loop.value<f32>
            %14 = loop.exp(%13) : !loop.value<f32>
            %15 = loop.load(%in2, %i) : !loop.value<f32>
            %16 = loop.mul(%14, %15) : !loop.value<f32>
            loop.store(%out0, %i, %13)
            loop.store(%out1, %i, %14)
            %17 = loop.cast(%16) : !loop.value<f64>
            loop.yield([%17])
          }
          %18 = loop.cast(%total) : !loop.value<f32>
          loop.store(%out3, 0, %18)
          %19 = loop.constant(0) : !loop.value<f32>
          loop.parallel(4) {
          ^bb0(%i_1: !loop.value<index>):
            %20 = loop.load(%in1, %i_1) : !loop.value<f32>
            %21 = loop.load(%out1, %i_1) : !loop.value<f32>
            %22 = loop.load(%out1, %i_1 + 4) : !loop.value<f32>
            %23 = loop.load(%out1, %i_1 + 8) : !loop.value<f32>
            %24 = loop.add(%19, %21) : !loop.value<f32>
            %25 = loop.add(%24, %22) : !loop.value<f32>
            %26 = loop.add(%25, %23) : !loop.value<f32>
            %27 = loop.add(%20, %26) : !loop.value<f32>
            loop.store(%out2, %i_1, %27)
          }
        }
      }
    }
  }
  fusion.kernel(@fused_exp_mul_sub_0, strides = [[4, 1], [4, 1]], result_strides = [[4, 1]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !f32_3x4, %1: !f32_3x4):
    %2 = prim.exp(%0) : !f32_3x4
    %3 = prim.mul(%1, %2) : !f32_3x4
    %4 = prim.mul(%0, %0) : !f32_3x4
    %5 = torch.constant(1) : !i64_static
    %6 = prim.sub(%5, %4) : !f32_3x4
    %7 = prim.mul(%3, %6) : !f32_3x4
    fusion.yield(%7)
  } {
    loop.kernel() {
    ^bb0(%in0: !loop.buffer<f32>, %in1: !loop.buffer<f32>, %out0: !loop.buffer<f32>):
      %team = loop.team(12, 12, 32768) : !loop.value<index>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %8, %9 = loop.share(12, %thread, %team) : !loop.value<index>, !loop.value<index>
        %10 = loop.constant(1) : !loop.value<f32>
        loop.parallel(12, start = %8, stops = [%9]) {
        ^bb0(%i: !loop.value<index>):
          %11 = loop.load(%in1, %i) : !loop.value<f32>
          %12 = loop.load(%in0, %i) : !loop.value<f32>
          %13 = loop.exp(%12) : !loop.value<f32>
          %14 = loop.mul(%11, %13) : !loop.value<f32>
          %15 = loop.mul(%12, %12) : !loop.value<f32>
          %16 = loop.sub(%10, %15) : !loop.value<f32>
          %17 = loop.mul(%14, %16) : !loop.value<f32>
          loop.store(%out0, %i, %17)
        }
      }
    }
  }
  fusion.kernel(@fused_exp_mul_0, strides = [[4, 1], []], result_strides = [[4, 1]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !f32_3x4, %1: !f32_0d):
    %2 = prim.exp(%0) : !f32_3x4
    %3 = prim.broadcast(%1, [3, 4]) : !f32_3x4
    %4 = prim.mul(%3, %2) : !f32_3x4
    fusion.yield(%4)
  } {
    loop.kernel() {
    ^bb0(%in0: !loop.buffer<f32>, %in1: !loop.buffer<f32>, %out0: !loop.buffer<f32>):
      %team = loop.team(12, 12, 32768) : !loop.value<index>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %5, %6 = loop.share(12, %thread, %team) : !loop.value<index>, !loop.value<index>
        %7 = loop.load(%in1, 0) : !loop.value<f32>
        loop.parallel(12, start = %5, stops = [%6]) {
        ^bb0(%i: !loop.value<index>):
          %8 = loop.load(%in0, %i) : !loop.value<f32>
          %9 = loop.exp(%8) : !loop.value<f32>
          %10 = loop.mul(%7, %9) : !loop.value<f32>
          loop.store(%out0, %i, %10)
        }
      }
    }
  }
  fusion.kernel(@fused_mul_0, strides = [[], [4, 1]], result_strides = [[4, 1]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !f32_0d, %1: !f32_3x4):
    %2 = prim.broadcast(%0, [3, 4]) : !f32_3x4
    %3 = prim.mul(%2, %1) : !f32_3x4
    fusion.yield(%3)
  } {
    loop.kernel() {
    ^bb0(%in0: !loop.buffer<f32>, %in1: !loop.buffer<f32>, %out0: !loop.buffer<f32>):
      %team = loop.team(12, 12, 32768) : !loop.value<index>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %4, %5 = loop.share(12, %thread, %team) : !loop.value<index>, !loop.value<index>
        %6 = loop.load(%in0, 0) : !loop.value<f32>
        loop.parallel(12, start = %4, stops = [%5]) {
        ^bb0(%i: !loop.value<index>):
          %7 = loop.load(%in1, %i) : !loop.value<f32>
          %8 = loop.mul(%6, %7) : !loop.value<f32>
          loop.store(%out0, %i, %8)
        }
      }
    }
  }
}
