!f32_2x3x6x6 = !torch.tensor<[2, 3, 6, 6], f32, "cpu">
!f32_4x3x3x3_grad = !torch.tensor<[4, 3, 3, 3], f32, "cpu", grad>
!f32_4 = !torch.tensor<[4], f32, "cpu">
!f32_2x4x2x2_grad = !torch.tensor<[2, 4, 2, 2], f32, "cpu", grad>
!f32_2x4x2x2 = !torch.tensor<[2, 4, 2, 2], f32, "cpu">
!i32_2x4x2x2 = !torch.tensor<[2, 4, 2, 2], i32, "cpu">
!f32_1x4x1x1 = !torch.tensor<[1, 4, 1, 1], f32, "cpu">
!f32_2x4x4x4 = !torch.tensor<[2, 4, 4, 4], f32, "cpu">
!f32_4x3x3x3 = !torch.tensor<[4, 3, 3, 3], f32, "cpu">
!i64_2x4x2x2 = !torch.tensor<[2, 4, 2, 2], i64, "cpu">
!f32_4x1x1 = !torch.tensor<[4, 1, 1], f32, "cpu">
!f32_2x4x4x4_grad = !torch.tensor<[2, 4, 4, 4], f32, "cpu", grad>
!f64_2x4x4x4 = !torch.tensor<[2, 4, 4, 4], f64, "cpu">
!f64_1x4x1x1 = !torch.tensor<[1, 4, 1, 1], f64, "cpu">
!i64_static = !torch.scalar<i64, static>
!f64_static = !torch.scalar<f64, static>
!bool_2x4x4x4 = !torch.tensor<[2, 4, 4, 4], bool, "cpu">
builtin.module attributes {torch.version = "0.2", mem.bufferized} {
  func.func @main(%arg0: !f32_2x3x6x6, %arg1: !f32_4x3x3x3_grad, %arg2: !f32_4, %arg3: !f32_4) -> !f32_2x4x2x2_grad {
    %0 = torch.tape(@reference, [%arg0, %arg1, %arg2, %arg3]) : !torch.tape
    %1, %2, %3, %4, %5, %6, %7, %8, %9 = torch.call(@forward, [%arg0, %arg1, %arg2, %arg3]) : !f32_4, !f32_4, !f32_2x4x2x2, !i32_2x4x2x2, !f32_1x4x1x1, !f32_1x4x1x1, !f32_2x4x4x4, !f32_2x3x6x6, !f32_4x3x3x3
    mem.free(%arg0)
    %10 = torch.attach(@backward, [%3], [%arg1], [%4, %5, %6, %7, %8, %9], tape = %0) : !f32_2x4x2x2_grad
    mem.free(%arg1, %0, %3, %4, %5, %6, %7, %8, %9)
    mem.commit()
    %11 = torch.write_back(%arg2, %1, hidden = true) : !f32_4
    %12 = torch.write_back(%arg3, %2, hidden = true) : !f32_4
    func.return %10 : !f32_2x4x2x2_grad
  }
  func.func @forward(
    %arg0: !f32_2x3x6x6 {torch.saved},
    %arg1: !f32_4x3x3x3 {torch.saved},
    %arg2: !f32_4,
    %arg3: !f32_4
  ) -> (!f32_4, !f32_4, !f32_2x4x2x2, !i32_2x4x2x2, !f32_1x4x1x1, !f32_1x4x1x1, !f32_2x4x4x4,
      !f32_2x3x6x6, !f32_4x3x3x3) {
    %0 = torch.aten.convolution.default(%arg0, %arg1, none, [1, 1], [0, 0], [1, 1], false, [0, 0], 1) {torch.strides = #torch.literal<[[108, 36, 6, 1], [27, 9, 3, 1]]>} : !f32_2x4x4x4
    %1, %2, %3, %4, %5 = fusion.launch(@fused_cast_sum_div_sub_rsqrt_0, [%0, %arg2, %arg3])
        {torch.strides = #torch.literal<[[64, 16, 4, 1], [1], [1]]>,
        torch.result_strides = #torch.literal<[[4, 1, 1, 1], [4, 1, 1, 1], [1], [1],
        [64, 16, 4, 1]]>} : !f32_1x4x1x1, !f32_1x4x1x1, !f32_4, !f32_4, !f32_2x4x4x4
    mem.free(%arg2, %arg3)
    %6, %7 = torch.aten.max_pool2d_with_indices.default(%5, [2, 2]) {torch.strides = #torch.literal<[[64, 16, 4, 1]]>} : !f32_2x4x2x2, !i64_2x4x2x2
    mem.free(%5)
    %8 = fusion.launch(@fused_cast_0, [%7]) {torch.strides = #torch.literal<[[16, 4, 2, 1]]>, torch.result_strides = #torch.literal<[[16, 4, 2, 1]]>} : !i32_2x4x2x2
    mem.free(%7)
    %9 = torch.result(%6, strides = [16, 4, 2, 1]) : !f32_2x4x2x2
    mem.free(%6)
    %10 = torch.result(%3) : !f32_4
    mem.free(%3)
    %11 = torch.result(%4) : !f32_4
    mem.free(%4)
    func.return %10, %11, %9, %8, %2, %1, %0, %arg0, %arg1 : !f32_4, !f32_4, !f32_2x4x2x2, !i32_2x4x2x2, !f32_1x4x1x1, !f32_1x4x1x1, !f32_2x4x4x4, !f32_2x3x6x6, !f32_4x3x3x3
  }
  func.func @backward(
    %0: !i32_2x4x2x2,
    %1: !f32_1x4x1x1,
    %2: !f32_1x4x1x1,
    %3: !f32_2x4x4x4,
    %arg0: !f32_2x3x6x6 {torch.shared},
    %arg1: !f32_4x3x3x3 {torch.shared},
    %grad: !f32_2x4x2x2
  ) -> !f32_4x3x3x3 {
    %4 = fusion.launch(@fused_cast_1, [%0]) {torch.strides = #torch.literal<[[16, 4, 2, 1]]>, torch.result_strides = #torch.literal<[[16, 4, 2, 1]]>} : !i64_2x4x2x2
    mem.free(%0)
    %5 = fusion.launch(@fused_sub_mul_lt_where_0, [%3, %2, %1]) {torch.strides = #torch.literal<[[64, 16, 4, 1], [4, 1, 1, 1], [4, 1, 1, 1]]>, torch.result_strides = #torch.literal<[[64, 16, 4, 1]]>} : !f32_2x4x4x4
    %6 = torch.aten.max_pool2d_with_indices_backward.default(%grad, %5, [2, 2], [], [0, 0], [1, 1], false, %4) : !f32_2x4x4x4
    mem.free(%grad, %4, %5)
    %7 = prim.reshape(%2, [4, 1, 1]) : !f32_4x1x1
    %8 = prim.reshape(%1, [4, 1, 1]) : !f32_4x1x1
    %9 = fusion.launch(@fused_sub_mul_lt_le_sum_0, [%3, %2, %1, %6, %7, %8])
        {torch.strides = #torch.literal<[[64, 16, 4, 1], [4, 1, 1, 1], [4, 1, 1, 1],
        [64, 16, 4, 1], [1, 1, 1], [1, 1, 1]]>,
        torch.result_strides = #torch.literal<[[64, 16, 4, 1]]>} : !f32_2x4x4x4
    mem.free(%1, %2, %3, %6, %7, %8)
    %10, %11, %12 = torch.aten.convolution_backward.default(%9, %arg0, %arg1, none, [1, 1], [0, 0],
        [1, 1], false, [0, 0], 1, [false, true, false])
        {torch.strides = #torch.literal<[[64, 16, 4, 1], [108, 36, 6, 1], [27, 9, 3, 1]]>} : none,
        !f32_4x3x3x3, none
    mem.free(%arg0, %arg1, %9, %10, %12)
    func.return %11 : !f32_4x3x3x3
  }
  func.func @reference(%0: !f32_2x3x6x6, %1: !f32_4x3x3x3_grad, %2: !f32_4, %3: !f32_4) -> (!f32_2x4x2x2_grad, !f32_4x3x3x3_grad) attributes {torch.reference} {
    %4 = torch.aten.alias.default(%1) : !f32_4x3x3x3_grad
    %5 = torch.aten.convolution.default(%0, %4, none, [1, 1], [0, 0], [1, 1], false, [0, 0], 1) {torch.strides = #torch.literal<[[108, 36, 6, 1], [27, 9, 3, 1]]>} : !f32_2x4x4x4_grad
    %6, %7, %8 = torch.aten._native_batch_norm_legit.no_stats(%5, none, none, true, 0.1, 1.0e-05) : !f32_2x4x4x4_grad, !f32_4, !f32_4
    %9 = torch.aten.relu.default(%6) : !f32_2x4x4x4_grad
    %10, %11 = torch.aten.max_pool2d_with_indices.default(%9, [2, 2]) {torch.strides = #torch.literal<[[64, 16, 4, 1]]>} : !f32_2x4x2x2_grad, !i64_2x4x2x2
    func.return %10, %4 : !f32_2x4x2x2_grad, !f32_4x3x3x3_grad
  }
  fusion.kernel(@fused_cast_sum_div_sub_rsqrt_0, strides = [[64, 16, 4, 1], [1], [1]], result_strides = [[4, 1, 1, 1], [4, 1, 1, 1], [1], [1], [64, 16, 4, 1]]) {fusion.target = "nvfuser", fusion.stage = "convert-to-nvfuser"} {
  ^bb0(%0: !f32_2x4x4x4, %1: !f32_4, %2: !f32_4):
    %3 = prim.cast(%0, f64) : !f64_2x4x4x4
    %4 = prim.sum(%3, [0, 2, 3]) : !f64_1x4x1x1
    %5 = torch.constant(32) : !i64_static
    %6 = prim.div(%4, %5) : !f64_1x4x1x1
    %7 = prim.cast(%6, f32) : !f32_1x4x1x1
    %8 = prim.broadcast(%7, [2, 4, 4, 4]) : !f32_2x4x4x4
    %9 = prim.sub(%0, %8) : !f32_2x4x4x4
    %10 = prim.mul(%9, %9) : !f32_2x4x4x4
    %11 = prim.sum(%10, [0, 2, 3]) : !f32_1x4x1x1
    %12 = prim.div(%11, %5) : !f32_1x4x1x1
    %13 = torch.constant(1.0e-05) : !f64_static
    %14 = prim.add(%12, %13) : !f32_1x4x1x1
    %15 = prim.rsqrt(%14) : !f32_1x4x1x1
    %16 = prim.broadcast(%15, [2, 4, 4, 4]) : !f32_2x4x4x4
    %17 = prim.mul(%9, %16) : !f32_2x4x4x4
    %18 = prim.reshape(%11, [4]) : !f32_4
    %19 = torch.constant(31) : !i64_static
    %20 = prim.div(%18, %19) : !f32_4
    %21 = torch.constant(0.1) : !f64_static
    %22 = prim.reshape(%7, [4]) : !f32_4
    %23 = prim.mul(%21, %22) : !f32_4
    %24 = torch.constant(0.9) : !f64_static
    %25 = prim.mul(%24, %1) : !f32_4
    %26 = prim.add(%23, %25) : !f32_4
    %27 = prim.mul(%21, %20) : !f32_4
    %28 = prim.mul(%24, %2) : !f32_4
    %29 = prim.add(%27, %28) : !f32_4
    %30 = torch.constant(0) : !i64_static
    %31 = prim.lt(%17, %30) : !bool_2x4x4x4
    %32 = prim.where(%31, %30, %17) : !f32_2x4x4x4
    fusion.yield(%7, %15, %26, %29, %32)
  } {
    nvfuser.kernel() {
    ^bb0(%33: !f32_2x4x4x4, %34: !f32_4, %35: !f32_4):
      %36, %37, %38, %39, %40 = nvfuser.definition([[4, 1, 1, 1], [4, 1, 1, 1], [1], [1], [64, 16, 4, 1]]) : !f32_1x4x1x1, !f32_1x4x1x1, !f32_4, !f32_4, !f32_2x4x4x4 {
        %41 = nvfuser.define_tensor(%33, [2, 4, 16], [64, 16, 1], 0, [0, 1, 2]) : !nvfuser.val<f32, 3>
        %42 = nvfuser.define_tensor(%34, [4], [1], 0, [0]) : !nvfuser.val<f32, 1>
        %43 = nvfuser.define_tensor(%35, [4], [1], 0, [0]) : !nvfuser.val<f32, 1>
        %44 = nvfuser.cast(%41, f64) : !nvfuser.val<f64, 3>
        %45 = nvfuser.sum(%44, [0, 2]) : !nvfuser.val<f64, 1>
        %46 = nvfuser.define_scalar(32.0, f64) : !nvfuser.val<f64>
        %47 = nvfuser.div(%45, %46) : !nvfuser.val<f64, 1>
        %48 = nvfuser.cast(%47, f32) : !nvfuser.val<f32, 1>
        %49 = nvfuser.broadcast(%48, [true, false, true]) : !nvfuser.val<f32, 3>
        %50 = nvfuser.sub(%41, %49) : !nvfuser.val<f32, 3>
        %51 = nvfuser.mul(%50, %50) : !nvfuser.val<f32, 3>
        %52 = nvfuser.sum(%51, [0, 2]) : !nvfuser.val<f32, 1>
        %53 = nvfuser.define_scalar(32.0, f32) : !nvfuser.val<f32>
        %54 = nvfuser.div(%52, %53) : !nvfuser.val<f32, 1>
        %55 = nvfuser.define_scalar(9.999999747378752e-06, f32) : !nvfuser.val<f32>
        %56 = nvfuser.add(%54, %55) : !nvfuser.val<f32, 1>
        %57 = nvfuser.rsqrt(%56) : !nvfuser.val<f32, 1>
        %58 = nvfuser.define_scalar(0.10000000149011612, f32) : !nvfuser.val<f32>
        %59 = nvfuser.mul(%58, %48) : !nvfuser.val<f32, 1>
        %60 = nvfuser.define_scalar(0.8999999761581421, f32) : !nvfuser.val<f32>
        %61 = nvfuser.mul(%60, %42) : !nvfuser.val<f32, 1>
        %62 = nvfuser.add(%59, %61) : !nvfuser.val<f32, 1>
        %63 = nvfuser.define_scalar(31.0, f32) : !nvfuser.val<f32>
        %64 = nvfuser.div(%52, %63) : !nvfuser.val<f32, 1>
        %65 = nvfuser.mul(%58, %64) : !nvfuser.val<f32, 1>
        %66 = nvfuser.mul(%60, %43) : !nvfuser.val<f32, 1>
        %67 = nvfuser.add(%65, %66) : !nvfuser.val<f32, 1>
        %68 = nvfuser.broadcast(%57, [true, false, true]) : !nvfuser.val<f32, 3>
        %69 = nvfuser.mul(%50, %68) : !nvfuser.val<f32, 3>
        %70 = nvfuser.define_scalar(0.0, f32) : !nvfuser.val<f32>
        %71 = nvfuser.lt(%69, %70) : !nvfuser.val<bool, 3>
        %72 = nvfuser.where(%71, %70, %69) : !nvfuser.val<f32, 3>
        nvfuser.add_output(%48, shape = [4], strides = [1])
        nvfuser.add_output(%57, shape = [4], strides = [1])
        nvfuser.add_output(%62, shape = [4], strides = [1])
        nvfuser.add_output(%67, shape = [4], strides = [1])
        nvfuser.set_allocation_domain(%72, [0, 1, 2])
        nvfuser.add_output(%72, shape = [2, 4, 16], strides = [64, 16, 1])
      }
      fusion.yield(%36, %37, %38, %39, %40)
    }
  }
  fusion.kernel(@fused_cast_0, strides = [[16, 4, 2, 1]], result_strides = [[16, 4, 2, 1]]) {fusion.target = "nvfuser", fusion.stage = "convert-to-nvfuser"} {
  ^bb0(%0: !i64_2x4x2x2):
    %1 = prim.cast(%0, i32) : !i32_2x4x2x2
    fusion.yield(%1)
  } {
    nvfuser.kernel() {
    ^bb0(%2: !i64_2x4x2x2):
      %3 = nvfuser.definition([[16, 4, 2, 1]]) : !i32_2x4x2x2 {
        %4 = nvfuser.define_tensor(%2, [32], [1], 0, [0]) : !nvfuser.val<i64, 1>
        %5 = nvfuser.cast(%4, i32) : !nvfuser.val<i32, 1>
        nvfuser.add_output(%5, shape = [32], strides = [1])
      }
      fusion.yield(%3)
    }
  }
  fusion.kernel(@fused_cast_1, strides = [[16, 4, 2, 1]], result_strides = [[16, 4, 2, 1]]) {fusion.target = "nvfuser", fusion.stage = "convert-to-nvfuser"} {
  ^bb0(%0: !i32_2x4x2x2):
    %1 = prim.cast(%0, i64) : !i64_2x4x2x2
    fusion.yield(%1)
  } {
    nvfuser.kernel() {
    ^bb0(%2: !i32_2x4x2x2):
      %3 = nvfuser.definition([[16, 4, 2, 1]]) : !i64_2x4x2x2 {
        %4 = nvfuser.define_tensor(%2, [32], [1], 0, [0]) : !nvfuser.val<i32, 1>
        %5 = nvfuser.cast(%4, i64) : !nvfuser.val<i64, 1>
        nvfuser.add_output(%5, shape = [32], strides = [1])
      }
      fusion.yield(%3)
    }
  }
  fusion.kernel(@fused_sub_mul_lt_where_0, strides = [[64, 16, 4, 1], [4, 1, 1, 1], [4, 1, 1, 1]], result_strides = [[64, 16, 4, 1]]) {fusion.target = "nvfuser", fusion.stage = "convert-to-nvfuser"} {
  ^bb0(%0: !f32_2x4x4x4, %1: !f32_1x4x1x1, %2: !f32_1x4x1x1):
    %3 = prim.broadcast(%1, [2, 4, 4, 4]) : !f32_2x4x4x4
    %4 = prim.sub(%0, %3) : !f32_2x4x4x4
    %5 = prim.broadcast(%2, [2, 4, 4, 4]) : !f32_2x4x4x4
    %6 = prim.mul(%4, %5) : !f32_2x4x4x4
    %7 = torch.constant(0) : !i64_static
    %8 = prim.lt(%6, %7) : !bool_2x4x4x4
    %9 = prim.where(%8, %7, %6) : !f32_2x4x4x4
    fusion.yield(%9)
  } {
    nvfuser.kernel() {
    ^bb0(%10: !f32_2x4x4x4, %11: !f32_1x4x1x1, %12: !f32_1x4x1x1):
      %13 = nvfuser.definition([[64, 16, 4, 1]]) : !f32_2x4x4x4 {
        %14 = nvfuser.define_tensor(%10, [2, 4, 16], [64, 16, 1], 0, [0, 1, 2]) : !nvfuser.val<f32, 3>
        %15 = nvfuser.define_tensor(%11, [4], [1], 0, [0]) : !nvfuser.val<f32, 1>
        %16 = nvfuser.define_tensor(%12, [4], [1], 0, [0]) : !nvfuser.val<f32, 1>
        %17 = nvfuser.broadcast(%15, [true, false, true]) : !nvfuser.val<f32, 3>
        %18 = nvfuser.sub(%14, %17) : !nvfuser.val<f32, 3>
        %19 = nvfuser.broadcast(%16, [true, false, true]) : !nvfuser.val<f32, 3>
        %20 = nvfuser.mul(%18, %19) : !nvfuser.val<f32, 3>
        %21 = nvfuser.define_scalar(0.0, f32) : !nvfuser.val<f32>
        %22 = nvfuser.lt(%20, %21) : !nvfuser.val<bool, 3>
        %23 = nvfuser.where(%22, %21, %20) : !nvfuser.val<f32, 3>
        nvfuser.set_allocation_domain(%23, [0, 1, 2])
        nvfuser.add_output(%23, shape = [2, 4, 16], strides = [64, 16, 1])
      }
      fusion.yield(%13)
    }
  }
  fusion.kernel(@fused_sub_mul_lt_le_sum_0, strides = [[64, 16, 4, 1], [4, 1, 1, 1], [4, 1, 1, 1], [64, 16, 4, 1], [1, 1, 1], [1, 1, 1]], result_strides = [[64, 16, 4, 1]]) {fusion.target = "nvfuser", fusion.stage = "convert-to-nvfuser"} {
  ^bb0(
    %0: !f32_2x4x4x4,
    %1: !f32_1x4x1x1,
    %2: !f32_1x4x1x1,
    %3: !f32_2x4x4x4,
    %4: !f32_4x1x1,
    %5: !f32_4x1x1
  ):
    %6 = prim.broadcast(%1, [2, 4, 4, 4]) : !f32_2x4x4x4
    %7 = prim.sub(%0, %6) : !f32_2x4x4x4
    %8 = prim.broadcast(%2, [2, 4, 4, 4]) : !f32_2x4x4x4
    %9 = prim.mul(%7, %8) : !f32_2x4x4x4
    %10 = torch.constant(0) : !i64_static
    %11 = prim.lt(%9, %10) : !bool_2x4x4x4
    %12 = prim.where(%11, %10, %9) : !f32_2x4x4x4
    %13 = prim.le(%12, %10) : !bool_2x4x4x4
    %14 = prim.where(%13, %10, %3) : !f32_2x4x4x4
    %15 = prim.sum(%14, [0, 2, 3]) : !f32_1x4x1x1
    %16 = torch.constant(32) : !i64_static
    %17 = prim.div(%15, %16) : !f32_1x4x1x1
    %18 = prim.broadcast(%17, [2, 4, 4, 4]) : !f32_2x4x4x4
    %19 = prim.sub(%14, %18) : !f32_2x4x4x4
    %20 = prim.broadcast(%4, [2, 4, 4, 4]) : !f32_2x4x4x4
    %21 = prim.sub(%0, %20) : !f32_2x4x4x4
    %22 = prim.broadcast(%5, [2, 4, 4, 4]) : !f32_2x4x4x4
    %23 = prim.mul(%21, %22) : !f32_2x4x4x4
    %24 = prim.mul(%14, %23) : !f32_2x4x4x4
    %25 = prim.sum(%24, [0, 2, 3]) : !f32_1x4x1x1
    %26 = prim.div(%25, %16) : !f32_1x4x1x1
    %27 = prim.broadcast(%26, [2, 4, 4, 4]) : !f32_2x4x4x4
    %28 = prim.mul(%23, %27) : !f32_2x4x4x4
    %29 = prim.sub(%19, %28) : !f32_2x4x4x4
    %30 = prim.mul(%29, %22) : !f32_2x4x4x4
    fusion.yield(%30)
  } {
    nvfuser.kernel() {
    ^bb0(
      %31: !f32_2x4x4x4,
      %32: !f32_1x4x1x1,
      %33: !f32_1x4x1x1,
      %34: !f32_2x4x4x4,
      %35: !f32_4x1x1,
      %36: !f32_4x1x1
    ):
      %37 = nvfuser.definition([[64, 16, 4, 1]]) : !f32_2x4x4x4 {
        %38 = nvfuser.define_tensor(%31, [2, 4, 16], [64, 16, 1], 0, [0, 1, 2]) : !nvfuser.val<f32, 3>
        %39 = nvfuser.define_tensor(%32, [4], [1], 0, [0]) : !nvfuser.val<f32, 1>
        %40 = nvfuser.define_tensor(%33, [4], [1], 0, [0]) : !nvfuser.val<f32, 1>
        %41 = nvfuser.define_tensor(%34, [2, 4, 16], [64, 16, 1], 0, [0, 1, 2]) : !nvfuser.val<f32, 3>
        %42 = nvfuser.define_tensor(%35, [4], [1], 0, [0]) : !nvfuser.val<f32, 1>
        %43 = nvfuser.define_tensor(%36, [4], [1], 0, [0]) : !nvfuser.val<f32, 1>
        %44 = nvfuser.broadcast(%39, [true, false, true]) : !nvfuser.val<f32, 3>
        %45 = nvfuser.sub(%38, %44) : !nvfuser.val<f32, 3>
        %46 = nvfuser.broadcast(%40, [true, false, true]) : !nvfuser.val<f32, 3>
        %47 = nvfuser.mul(%45, %46) : !nvfuser.val<f32, 3>
        %48 = nvfuser.define_scalar(0.0, f32) : !nvfuser.val<f32>
        %49 = nvfuser.lt(%47, %48) : !nvfuser.val<bool, 3>
        %50 = nvfuser.where(%49, %48, %47) : !nvfuser.val<f32, 3>
        %51 = nvfuser.le(%50, %48) : !nvfuser.val<bool, 3>
        %52 = nvfuser.where(%51, %48, %41) : !nvfuser.val<f32, 3>
        %53 = nvfuser.sum(%52, [0, 2]) : !nvfuser.val<f32, 1>
        %54 = nvfuser.broadcast(%42, [true, false, true]) : !nvfuser.val<f32, 3>
        %55 = nvfuser.sub(%38, %54) : !nvfuser.val<f32, 3>
        %56 = nvfuser.broadcast(%43, [true, false, true]) : !nvfuser.val<f32, 3>
        %57 = nvfuser.mul(%55, %56) : !nvfuser.val<f32, 3>
        %58 = nvfuser.mul(%52, %57) : !nvfuser.val<f32, 3>
        %59 = nvfuser.sum(%58, [0, 2]) : !nvfuser.val<f32, 1>
        %60 = nvfuser.define_scalar(32.0, f32) : !nvfuser.val<f32>
        %61 = nvfuser.div(%53, %60) : !nvfuser.val<f32, 1>
        %62 = nvfuser.broadcast(%61, [true, false, true]) : !nvfuser.val<f32, 3>
        %63 = nvfuser.sub(%52, %62) : !nvfuser.val<f32, 3>
        %64 = nvfuser.div(%59, %60) : !nvfuser.val<f32, 1>
        %65 = nvfuser.broadcast(%64, [true, false, true]) : !nvfuser.val<f32, 3>
        %66 = nvfuser.mul(%57, %65) : !nvfuser.val<f32, 3>
        %67 = nvfuser.sub(%63, %66) : !nvfuser.val<f32, 3>
        %68 = nvfuser.mul(%67, %56) : !nvfuser.val<f32, 3>
        nvfuser.set_allocation_domain(%68, [0, 1, 2])
        nvfuser.add_output(%68, shape = [2, 4, 16], strides = [64, 16, 1])
      }
      fusion.yield(%37)
    }
  }
}
