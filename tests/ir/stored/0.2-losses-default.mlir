!f32_32x4_grad = !torch.tensor<[32, 4], f32, "cpu", grad>
!f32_1024x4_grad = !torch.tensor<[1024, 4], f32, "cpu", grad>
!f32_1024_grad = !torch.tensor<[1024], f32, "cpu", grad>
!i64_32 = !torch.tensor<[32], i64, "cpu">
!f32_32_grad = !torch.tensor<[32], f32, "cpu", grad>
!f32_0d_grad = !torch.tensor<[], f32, "cpu", grad>
!f32_32 = !torch.tensor<[32], f32, "cpu">
!f32_0d = !torch.tensor<[], f32, "cpu">
!f32_32x4 = !torch.tensor<[32, 4], f32, "cpu">
!f32_1024x4 = !torch.tensor<[1024, 4], f32, "cpu">
!f32_1024 = !torch.tensor<[1024], f32, "cpu">
!i64_static = !torch.scalar<i64, static>
!bool_32 = !torch.tensor<[32], bool, "cpu">
!bool_1 = !torch.tensor<[1], bool, "cpu">
!bool_32x1 = !torch.tensor<[32, 1], bool, "cpu">
!f32_32x1 = !torch.tensor<[32, 1], f32, "cpu">
!bool_0d = !torch.tensor<[], bool, "cpu">
builtin.module attributes {torch.version = "0.2", mem.bufferized} {
  func.func @main(
    %arg0: !f32_32x4_grad,
    %arg1: !f32_1024x4_grad,
    %arg2: !f32_1024_grad,
    %arg3: !i64_32
  ) -> (!f32_32_grad, !f32_0d_grad) {
    %0 = torch.tape(@reference, [%arg0, %arg1, %arg2, %arg3]) : !torch.tape
    %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12,
        %13 = torch.call(@forward, [%arg0, %arg1, %arg2, %arg3]) : !f32_32, !f32_0d, !i64_32,
        !f32_32x4, !f32_1024x4, !f32_1024, !f32_32x4, !f32_32x4, !f32_1024x4, !f32_1024, !i64_32,
        !f32_1024x4, !f32_1024
    mem.free(%arg3)
    %14 = torch.attach(@backward, [%2], [%arg0, %arg1, %arg2], [%3, %4, %5, %6, %7], tape = %0) : !f32_0d_grad
    mem.free(%2, %4, %5, %6)
    %15 = torch.attach(@backward1, [%1], [%arg0, %arg1, %arg2], [%8, %9, %10, %11, %7, %12, %13, %3], tape = %0, at = 4) : !f32_32_grad
    mem.free(%arg0, %arg1, %arg2, %0, %1, %3, %7, %8, %9, %10, %11, %12, %13)
    mem.commit()
    func.return %15, %14 : !f32_32_grad, !f32_0d_grad
  }
  func.func @forward(
    %arg0: !f32_32x4 {torch.saved},
    %arg1: !f32_1024x4 {torch.saved},
    %arg2: !f32_1024 {torch.saved},
    %arg3: !i64_32 {torch.saved}
  ) -> (!f32_32, !f32_0d, !i64_32, !f32_32x4, !f32_1024x4, !f32_1024, !f32_32x4, !f32_32x4,
      !f32_1024x4, !f32_1024, !i64_32, !f32_1024x4, !f32_1024) {
    %0 = mem.alloc([4, 1]) : !f32_32x4
    %1 = fusion.launch(@fused_sin_0, [%arg0], outs = [%0]) {torch.strides = #torch.literal<[[4, 1], none]>, torch.result_strides = #torch.literal<[[4, 1]]>} : !f32_32x4
    mem.free(%0)
    %2, %3, %4, %5 = torch.linear_cross_entropy(%1, %arg1, %arg2, %arg3, 2, -100, gradients = [true, true, true]) {fusion.target = "c"} : !f32_0d, !f32_32x4, !f32_1024x4, !f32_1024
    mem.free(%1)
    %6 = mem.alloc([]) : !f32_0d
    %7 = fusion.launch(@fused_div_0, [%2], outs = [%6]) {torch.strides = #torch.literal<[[], none]>, torch.result_strides = #torch.literal<[[]]>} : !f32_0d
    mem.free(%2, %6)
    %8 = torch.linear_cross_entropy(%arg0, %arg1, %arg2, %arg3, 0, 3) {fusion.target = "c"} : !f32_32
    %9 = torch.result(%8, strides = [1]) : !f32_32
    mem.free(%8)
    %10 = torch.result(%7, strides = []) : !f32_0d
    mem.free(%7)
    %arg0_1 = torch.snapshot(%arg0) : !f32_32x4
    %arg1_1 = torch.snapshot(%arg1) : !f32_1024x4
    %arg2_1 = torch.snapshot(%arg2) : !f32_1024
    %arg3_1 = torch.snapshot(%arg3) : !i64_32
    func.return %9, %10, %arg3, %3, %4, %5, %arg0, %arg0_1, %arg1_1, %arg2_1, %arg3_1, %arg1, %arg2
        : !f32_32, !f32_0d, !i64_32, !f32_32x4, !f32_1024x4, !f32_1024, !f32_32x4, !f32_32x4,
        !f32_1024x4, !f32_1024, !i64_32, !f32_1024x4, !f32_1024
  }
  func.func @backward(
    %arg3: !i64_32 {torch.shared},
    %0: !f32_32x4,
    %1: !f32_1024x4,
    %2: !f32_1024,
    %arg0: !f32_32x4 {torch.shared},
    %grad: !f32_0d
  ) -> (!f32_32x4, !f32_1024x4, !f32_1024) {
    %3 = mem.alloc([4, 1]) : !f32_1024x4
    %4 = mem.alloc([1]) : !f32_1024
    %5 = mem.alloc([4, 1]) : !f32_32x4
    %6, %7, %8 = fusion.launch(@fused_div_ne_amax_not_cos_0, [%grad, %arg3, %0, %1, %2, %arg0],
        outs = [%3, %4, %5]) {torch.strides = #torch.literal<[[], [1], [4, 1], [4, 1], [1], [4, 1],
        none, none, none]>, torch.result_strides = #torch.literal<[[4, 1], [1], [4, 1]]>}
        : !f32_1024x4, !f32_1024, !f32_32x4
    mem.free(%arg3, %0, %1, %2, %arg0, %grad, %3, %4, %5)
    func.return %8, %6, %7 : !f32_32x4, !f32_1024x4, !f32_1024
  }
  func.func @backward1(
    %arg0: !f32_32x4,
    %arg1: !f32_1024x4,
    %arg2: !f32_1024,
    %arg3: !i64_32,
    %arg0_1: !f32_32x4 {torch.shared},
    %arg1_1: !f32_1024x4 {torch.shared},
    %arg2_1: !f32_1024 {torch.shared},
    %arg3_1: !i64_32 {torch.shared},
    %grad: !f32_32
  ) -> (!f32_32x4, !f32_1024x4, !f32_1024) {
    mem.free(%arg0_1, %arg1_1, %arg2_1, %arg3_1)
    %0, %1, %2, %3 = torch.linear_cross_entropy(%arg0, %arg1, %arg2, %arg3, 0, 3, gradients = [true, true, true], grad = %grad) {fusion.target = "c"} : !f32_32, !f32_32x4, !f32_1024x4, !f32_1024
    mem.free(%arg0, %arg1, %arg2, %arg3, %grad, %0)
    func.return %1, %2, %3 : !f32_32x4, !f32_1024x4, !f32_1024
  }
  func.func @reference(%0: !f32_32x4_grad, %1: !f32_1024x4_grad, %2: !f32_1024_grad, %3: !i64_32)
      -> (!f32_0d_grad, !f32_32x4_grad, !f32_1024x4_grad, !f32_1024_grad, !f32_32_grad,
      !f32_32x4_grad, !f32_1024x4_grad, !f32_1024_grad) attributes {torch.reference} {
    %4 = torch.aten.alias.default(%0) : !f32_32x4_grad
    %5 = torch.aten.alias.default(%1) : !f32_1024x4_grad
    %6 = torch.aten.alias.default(%2) : !f32_1024_grad
    %7 = torch.linear_cross_entropy(%4, %5, %6, %3, 0, 3) : !f32_32_grad
    %8 = torch.aten.alias.default(%0) : !f32_32x4_grad
    %9 = torch.aten.sin.default(%8) : !f32_32x4_grad
    %10 = torch.aten.alias.default(%1) : !f32_1024x4_grad
    %11 = torch.aten.alias.default(%2) : !f32_1024_grad
    %12, %13, %14, %15 = torch.linear_cross_entropy(%9, %10, %11, %3, 2, -100, gradients = [true, true, true]) : !f32_0d_grad, !f32_32x4, !f32_1024x4, !f32_1024
    %16 = torch.constant(100) : !i64_static
    %17 = torch.aten.div.Tensor(%12, %16) : !f32_0d_grad
    func.return %17, %8, %10, %11, %7, %4, %5, %6 : !f32_0d_grad, !f32_32x4_grad, !f32_1024x4_grad, !f32_1024_grad, !f32_32_grad, !f32_32x4_grad, !f32_1024x4_grad, !f32_1024_grad
  }
  fusion.kernel(@fused_sin_0, strides = [[4, 1]], result_strides = [[4, 1]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !f32_32x4):
    %1 = prim.sin(%0) : !f32_32x4
    fusion.yield(%1)
  } {
    loop.kernel() {
    ^bb0(%in0: !loop.buffer<f32>, %out0: !loop.buffer<f32>):
      %team = loop.team(128, 128, 32768) : !loop.value<index>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %2, %3 = loop.share(128, %thread, %team) : !loop.value<index>, !loop.value<index>
        loop.parallel(128, start = %2, stops = [%3]) {
        ^bb0(%i: !loop.value<index>):
          %4 = loop.load(%in0, %i) : !loop.value<f32>
          %5 = loop.sin(%4) : !loop.value<f32>
          loop.store(%out0, %i, %5)
        }
      }
    }
  }
  fusion.kernel(@fused_div_0, strides = [[]], result_strides = [[]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !f32_0d):
    %1 = torch.constant(100) : !i64_static
    %2 = prim.div(%0, %1) : !f32_0d
    fusion.yield(%2)
  } {
    loop.kernel() {
    ^bb0(%in0: !loop.buffer<f32>, %out0: !loop.buffer<f32>):
      %team = loop.team(1, 1, 32768) : !loop.value<index>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %3, %4 = loop.share(1, %thread, %team) : !loop.value<index>, !loop.value<index>
        loop.parallel(1, start = %3, stops = [%4]) {
        ^bb0(%row: !loop.value<index>):
          %5 = loop.load(%in0, 0) : !loop.value<f32>
          %6 = loop.constant(100) : !loop.value<f32>
          %7 = loop.div(%5, %6) : !loop.value<f32>
          loop.store(%out0, 0, %7)
        }
      }
    }
  }
  fusion.kernel(@fused_div_ne_amax_not_cos_0, strides = [[], [1], [4, 1], [4, 1], [1], [4, 1]], result_strides = [[4, 1], [1], [4, 1]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !f32_0d, %1: !i64_32, %2: !f32_32x4, %3: !f32_1024x4, %4: !f32_1024, %5: !f32_32x4):
    %6 = torch.constant(100) : !i64_static
    %7 = prim.div(%0, %6) : !f32_0d
    %8 = torch.constant(-100) : !i64_static
    %9 = prim.ne(%1, %8) : !bool_32
    %10 = prim.amax(%9, [0]) : !bool_1
    %11 = prim.reshape(%9, [32, 1]) : !bool_32x1
    %12 = prim.not(%11) : !bool_32x1
    %13 = torch.constant(0) : !i64_static
    %14 = prim.broadcast(%7, [32, 1]) : !f32_32x1
    %15 = prim.where(%12, %13, %14) : !f32_32x1
    %16 = prim.broadcast(%15, [32, 4]) : !f32_32x4
    %17 = prim.mul(%2, %16) : !f32_32x4
    %18 = prim.reshape(%10, []) : !bool_0d
    %19 = prim.not(%18) : !bool_0d
    %20 = prim.where(%19, %13, %7) : !f32_0d
    %21 = prim.broadcast(%20, [1024, 4]) : !f32_1024x4
    %22 = prim.mul(%3, %21) : !f32_1024x4
    %23 = prim.broadcast(%20, [1024]) : !f32_1024
    %24 = prim.mul(%4, %23) : !f32_1024
    %25 = prim.cos(%5) : !f32_32x4
    %26 = prim.mul(%17, %25) : !f32_32x4
    fusion.yield(%22, %24, %26)
  } {
    loop.kernel() {
    ^bb0(
      %in0: !loop.buffer<f32>,
      %in1: !loop.buffer<i64>,
      %in2: !loop.buffer<f32>,
      %in3: !loop.buffer<f32>,
      %in4: !loop.buffer<f32>,
      %in5: !loop.buffer<f32>,
      %out0: !loop.buffer<f32>,
      %out1: !loop.buffer<f32>,
      %out2: !loop.buffer<f32>
    ):
      %tmp = loop.alloc(1) : !loop.buffer<f32>
      %tmp_1 = loop.alloc(1) : !loop.buffer<bool>
      %tmp_2 = loop.alloc(32) : !loop.buffer<f32>
      %tmp_3 = loop.alloc(1) : !loop.buffer<f32>
      %team = loop.team(1, 5280, 32768) : !loop.value<index>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %27, %28 = loop.share(1, %thread, %team) : !loop.value<index>, !loop.value<index>
        loop.parallel(1, start = %27, stops = [%28]) {
        ^bb0(%row: !loop.value<index>):
          %29 = loop.load(%in0, 0) : !loop.value<f32>
          %30 = loop.constant(100) : !loop.value<f32>
          %31 = loop.div(%29, %30) : !loop.value<f32>
          loop.store(%tmp, 0, %31)
          %32 = loop.constant(-100) : !loop.value<i64>
          %33 = loop.constant(0) : !loop.value<f32>
          %34 = loop.load(%tmp, 0) : !loop.value<f32>
          %total = loop.parallel(32, reductions = ["amax"]) : !loop.value<bool> {
          ^bb0(%i: !loop.value<index>):
            %35 = loop.load(%in1, %i) : !loop.value<i64>
            %36 = loop.ne(%35, %32) : !loop.value<bool>
            %37 = loop.not(%36) : !loop.value<bool>
            %38 = loop.where(%37, %33, %34) : !loop.value<f32>
            loop.store(%tmp_2, %i, %38)
            loop.yield([%36])
          }
          loop.store(%tmp_1, 0, %total)
          %39 = loop.load(%tmp_1, 0) : !loop.value<bool>
          %40 = loop.not(%39) : !loop.value<bool>
          %41 = loop.constant(0) : !loop.value<f32>
          %42 = loop.load(%tmp, 0) : !loop.value<f32>
          %43 = loop.where(%40, %41, %42) : !loop.value<f32>
          loop.store(%tmp_3, 0, %43)
          %44 = loop.load(%tmp_3, 0) : !loop.value<f32>
          loop.parallel(4096) {
          ^bb0(%i_1: !loop.value<index>):
            %45 = loop.load(%in3, %i_1) : !loop.value<f32>
            %46 = loop.mul(%45, %44) : !loop.value<f32>
            loop.store(%out0, %i_1, %46)
          }
          %47 = loop.load(%tmp_3, 0) : !loop.value<f32>
          loop.parallel(1024) {
          ^bb0(%i_2: !loop.value<index>):
            %48 = loop.load(%in4, %i_2) : !loop.value<f32>
            %49 = loop.mul(%48, %47) : !loop.value<f32>
            loop.store(%out1, %i_2, %49)
          }
          loop.parallel(32) {
          ^bb0(%i_3: !loop.value<index>):
            %50 = loop.load(%tmp_2, %i_3) : !loop.value<f32>
            loop.parallel(4) {
            ^bb0(%i_4: !loop.value<index>):
              %51 = loop.load(%in2, %i_3 * 4 + %i_4) : !loop.value<f32>
              %52 = loop.mul(%51, %50) : !loop.value<f32>
              %53 = loop.load(%in5, %i_3 * 4 + %i_4) : !loop.value<f32>
              %54 = loop.cos(%53) : !loop.value<f32>
              %55 = loop.mul(%52, %54) : !loop.value<f32>
              loop.store(%out2, %i_3 * 4 + %i_4, %55)
            }
          }
        }
      }
    }
  }
}
