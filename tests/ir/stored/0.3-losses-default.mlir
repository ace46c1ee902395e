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
!f32_1x1024 = !torch.tensor<[1, 1024], f32, "cpu">
!f32_1024 = !torch.tensor<[1024], f32, "cpu">
!f32_2x16x4 = !torch.tensor<[2, 16, 4], f32, "cpu">
!f32_1x16x4 = !torch.tensor<[1, 16, 4], f32, "cpu">
!f32_16x4 = !torch.tensor<[16, 4], f32, "cpu">
!i64_32x1 = !torch.tensor<[32, 1], i64, "cpu">
!f32_32x1 = !torch.tensor<[32, 1], f32, "cpu">
!i64_2x16x1 = !torch.tensor<[2, 16, 1], i64, "cpu">
!i64_1x16x1 = !torch.tensor<[1, 16, 1], i64, "cpu">
!i64_16x1 = !torch.tensor<[16, 1], i64, "cpu">
!f32_16x1 = !torch.tensor<[16, 1], f32, "cpu">
!f32_2x16x1 = !torch.tensor<[2, 16, 1], f32, "cpu">
!f32_1x16x1 = !torch.tensor<[1, 16, 1], f32, "cpu">
!f32_16x1024 = !torch.tensor<[16, 1024], f32, "cpu">
!f32_1024x16 = !torch.tensor<[1024, 16], f32, "cpu">
!f32_2x1024 = !torch.tensor<[2, 1024], f32, "cpu">
!f32_32x1024_grad = !torch.tensor<[32, 1024], f32, "cpu", grad>
!i64_static = !torch.scalar<i64, static>
!f32_32x1024 = !torch.tensor<[32, 1024], f32, "cpu">
!bool_32x1 = !torch.tensor<[32, 1], bool, "cpu">
!f64_static = !torch.scalar<f64, static>
!f32_1x1 = !torch.tensor<[1, 1], f32, "cpu">
!bool_32 = !torch.tensor<[32], bool, "cpu">
!bool_1 = !torch.tensor<[1], bool, "cpu">
!bool_0d = !torch.tensor<[], bool, "cpu">
!i64_1024 = !torch.tensor<[1024], i64, "cpu">
!i64_16x1024 = !torch.tensor<[16, 1024], i64, "cpu">
!bool_16x1024 = !torch.tensor<[16, 1024], bool, "cpu">
builtin.module attributes {torch.version = "0.3", mem.bufferized} {
  func.func @main(
    %arg0: !f32_32x4_grad,
    %arg1: !f32_1024x4_grad,
    %arg2: !f32_1024_grad,
    %arg3: !i64_32
  ) -> (!f32_32_grad, !f32_0d_grad) {
    %0 = torch.tape(@reference, [%arg0, %arg1, %arg2, %arg3]) : !torch.tape
    %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11 = torch.call(@forward, [%arg0, %arg1, %arg2, %arg3]) : !f32_32, !f32_0d, !i64_32, !f32_32x4, !f32_1024x4, !f32_1x1024, !f32_32x4, !f32_1024x4, !f32_32x4, !f32_1024x4, !f32_1024
    mem.free(%arg3)
    %12 = torch.attach(@backward, [%2], [%arg0, %arg1, %arg2], [%3, %4, %5, %6, %7, %8], tape = %0) : !f32_0d_grad
    mem.free(%2, %4, %5, %6)
    %13 = torch.attach(@backward1, [%1], [%arg0, %arg1, %arg2], [%3, %9, %10, %11, %7, %8], tape = %0, at = 4, residuals = [15, 3, 16, 0, 1], recovery = @recovery) : !f32_32_grad
    mem.free(%arg0, %arg1, %arg2, %0, %1, %3, %7, %8, %9, %10, %11)
    mem.commit()
    func.return %13, %12 : !f32_32_grad, !f32_0d_grad
  }
  func.func @forward(
    %arg0: !f32_32x4 {torch.saved},
    %arg1: !f32_1024x4 {torch.saved},
    %arg2: !f32_1024,
    %arg3: !i64_32 {torch.saved}
  ) -> (!f32_32, !f32_0d, !i64_32, !f32_32x4, !f32_1024x4, !f32_1x1024, !f32_32x4, !f32_1024x4,
      !f32_32x4, !f32_1024x4, !f32_1024) {
    %0 = prim.reshape(%arg0, [2, 16, 4]) : !f32_2x16x4
    %1 = prim.slice(%0, 0, 0, 1) : !f32_1x16x4
    %2 = prim.reshape(%1, [16, 4]) : !f32_16x4
    mem.free(%1)
    %3 = mem.alloc([1, 1]) : !i64_32x1
    %4 = mem.alloc([1, 1]) : !i64_32x1
    %5 = mem.alloc([1, 1]) : !f32_32x1
    %6, %7, %8 = fusion.launch(@fused_ne_where_full_neg_cast_0, [%arg3], outs = [%3, %4, %5])
        {torch.strides = #torch.literal<[[1], none, none, none]>,
        torch.result_strides = #torch.literal<[[1, 1], [1, 1], [1, 1]]>} : !i64_32x1, !i64_32x1,
        !f32_32x1
    mem.free(%3, %4, %5)
    %9 = prim.reshape(%6, [2, 16, 1]) : !i64_2x16x1
    mem.free(%6)
    %10 = prim.slice(%9, 0, 0, 1) : !i64_1x16x1
    %11 = prim.reshape(%10, [16, 1]) : !i64_16x1
    mem.free(%10)
    %12 = func.call @chunk1(%arg1, %arg2, %2, %11) : (!f32_1024x4, !f32_1024, !f32_16x4, !i64_16x1) -> !f32_16x1
    mem.free(%2, %11)
    %13 = prim.slice(%0, 0, 1, 2) : !f32_1x16x4
    mem.free(%0)
    %14 = prim.reshape(%13, [16, 4]) : !f32_16x4
    mem.free(%13)
    %15 = prim.slice(%9, 0, 1, 2) : !i64_1x16x1
    mem.free(%9)
    %16 = prim.reshape(%15, [16, 1]) : !i64_16x1
    mem.free(%15)
    %17 = func.call @chunk1(%arg1, %arg2, %14, %16) : (!f32_1024x4, !f32_1024, !f32_16x4, !i64_16x1) -> !f32_16x1
    mem.free(%14, %16)
    %18 = torch.aten.cat.default([%12, %17]) {torch.library_call} : !f32_32x1
    mem.free(%12, %17)
    %19 = mem.alloc([1, 1]) : !f32_32x1
    %20 = fusion.launch(@fused_neg_ne_cast_mul_where_0, [%18, %arg3], outs = [%19]) {torch.strides = #torch.literal<[[1, 1], [1], none]>, torch.result_strides = #torch.literal<[[1, 1]]>} : !f32_32x1
    mem.free(%18, %19)
    %21 = mem.alloc([4, 1]) : !f32_32x4
    %22 = fusion.launch(@fused_sin_0, [%arg0], outs = [%21]) {torch.strides = #torch.literal<[[4, 1], none]>, torch.result_strides = #torch.literal<[[4, 1]]>} : !f32_32x4
    mem.free(%21)
    %23 = prim.reshape(%22, [2, 16, 4]) : !f32_2x16x4
    mem.free(%22)
    %24 = prim.slice(%23, 0, 0, 1) : !f32_1x16x4
    %25 = prim.reshape(%24, [16, 4]) : !f32_16x4
    mem.free(%24)
    %26 = prim.reshape(%7, [2, 16, 1]) : !i64_2x16x1
    mem.free(%7)
    %27 = prim.slice(%26, 0, 0, 1) : !i64_1x16x1
    %28 = prim.reshape(%27, [16, 1]) : !i64_16x1
    mem.free(%27)
    %29 = prim.reshape(%8, [2, 16, 1]) : !f32_2x16x1
    mem.free(%8)
    %30 = prim.slice(%29, 0, 0, 1) : !f32_1x16x1
    %31 = prim.reshape(%30, [16, 1]) : !f32_16x1
    mem.free(%30)
    %32, %33, %34, %35 = func.call @chunk2(%arg1, %arg2, %25, %28, %28, %31, %31) : (!f32_1024x4, !f32_1024, !f32_16x4, !i64_16x1, !i64_16x1, !f32_16x1, !f32_16x1) -> (!f32_16x1, !f32_16x4, !f32_16x1024, !f32_1x1024)
    mem.free(%28, %31)
    %36 = prim.permute(%34, [1, 0]) : !f32_1024x16
    mem.free(%34)
    %37 = torch.aten.mm.default(%36, %25) : !f32_1024x4
    mem.free(%25, %36)
    %38 = prim.slice(%23, 0, 1, 2) : !f32_1x16x4
    mem.free(%23)
    %39 = prim.reshape(%38, [16, 4]) : !f32_16x4
    mem.free(%38)
    %40 = prim.slice(%26, 0, 1, 2) : !i64_1x16x1
    mem.free(%26)
    %41 = prim.reshape(%40, [16, 1]) : !i64_16x1
    mem.free(%40)
    %42 = prim.slice(%29, 0, 1, 2) : !f32_1x16x1
    mem.free(%29)
    %43 = prim.reshape(%42, [16, 1]) : !f32_16x1
    mem.free(%42)
    %44, %45, %46, %47 = func.call @chunk2(%arg1, %arg2, %39, %41, %41, %43, %43) : (!f32_1024x4, !f32_1024, !f32_16x4, !i64_16x1, !i64_16x1, !f32_16x1, !f32_16x1) -> (!f32_16x1, !f32_16x4, !f32_16x1024, !f32_1x1024)
    mem.free(%41, %43)
    %48 = prim.permute(%46, [1, 0]) : !f32_1024x16
    mem.free(%46)
    %49 = torch.aten.addmm.default(%37, %48, %39) {mem.accumulates} : !f32_1024x4
    mem.free(%37, %39, %48)
    %50 = torch.aten.cat.default([%32, %44]) {torch.library_call} : !f32_32x1
    mem.free(%32, %44)
    %51 = mem.alloc([]) : !f32_0d
    %52 = fusion.launch(@fused_neg_ne_cast_mul_sum_0, [%50, %arg3], outs = [%51]) {torch.strides = #torch.literal<[[1, 1], [1], none]>, torch.result_strides = #torch.literal<[[]]>} : !f32_0d
    mem.free(%50, %51)
    %53 = torch.aten.cat.default([%33, %45]) {torch.library_call} : !f32_32x4
    mem.free(%33, %45)
    %54 = torch.aten.cat.default([%35, %47]) {torch.library_call} : !f32_2x1024
    mem.free(%35, %47)
    %55 = torch.aten.sum.dim_IntList(%54, [0], keepdim = true) {torch.library_call} : !f32_1x1024
    mem.free(%54)
    %56 = prim.reshape(%20, [32]) : !f32_32
    mem.free(%20)
    %57 = torch.result(%56, strides = [1]) : !f32_32
    mem.free(%56)
    %58 = torch.result(%52, strides = []) : !f32_0d
    mem.free(%52)
    %arg1_1 = torch.snapshot(%arg1) : !f32_1024x4
    %arg0_1 = torch.snapshot(%arg0) : !f32_32x4
    %59 = mem.copy(%arg2) : !f32_1024
    mem.free(%arg2)
    func.return %57, %58, %arg3, %53, %49, %55, %arg0, %arg1, %arg0_1, %arg1_1, %59 : !f32_32, !f32_0d, !i64_32, !f32_32x4, !f32_1024x4, !f32_1x1024, !f32_32x4, !f32_1024x4, !f32_32x4, !f32_1024x4, !f32_1024
  }
  func.func @backward(
    %arg3: !i64_32 {torch.shared},
    %0: !f32_32x4,
    %1: !f32_1024x4,
    %2: !f32_1x1024,
    %arg0: !f32_32x4 {torch.shared},
    %arg1: !f32_1024x4 {torch.shared},
    %grad: !f32_0d
  ) -> (!f32_32x4, !f32_1024x4, !f32_1024) {
    mem.free(%arg1)
    %3 = mem.alloc([4, 1]) : !f32_1024x4
    %4 = mem.alloc([1024, 1]) : !f32_1x1024
    %5 = mem.alloc([4, 1]) : !f32_32x4
    %6, %7, %8 = fusion.launch(@fused_div_ne_or_amax_cos_0, [%grad, %arg3, %0, %1, %2, %arg0],
        outs = [%3, %4, %5]) {torch.strides = #torch.literal<[[], [1], [4, 1], [4, 1], [1024, 1],
        [4, 1], none, none, none]>,
        torch.result_strides = #torch.literal<[[4, 1], [1024, 1], [4, 1]]>} : !f32_1024x4,
        !f32_1x1024, !f32_32x4
    mem.free(%arg3, %0, %1, %2, %arg0, %grad, %3, %4, %5)
    %9 = prim.reshape(%7, [1024]) : !f32_1024
    mem.free(%7)
    func.return %8, %6, %9 : !f32_32x4, !f32_1024x4, !f32_1024
  }
  func.func @backward1(
    %arg3: !i64_32 {torch.shared},
    %arg0: !f32_32x4,
    %arg1: !f32_1024x4,
    %arg2: !f32_1024,
    %arg0_1: !f32_32x4 {torch.shared},
    %arg1_1: !f32_1024x4 {torch.shared},
    %grad: !f32_32
  ) -> (!f32_32x4, !f32_1024x4, !f32_1024) {
    mem.free(%arg0_1, %arg1_1)
    %0 = prim.reshape(%arg0, [2, 16, 4]) : !f32_2x16x4
    mem.free(%arg0)
    %1 = prim.slice(%0, 0, 0, 1) : !f32_1x16x4
    %2 = prim.reshape(%1, [16, 4]) : !f32_16x4
    mem.free(%1)
    %3 = mem.alloc([1, 1]) : !i64_32x1
    %4 = mem.alloc([1, 1]) : !f32_32x1
    %5, %6 = fusion.launch(@fused_ne_where_neg_cast_mul_0, [%arg3, %grad], outs = [%3, %4]) {torch.strides = #torch.literal<[[1], [1], none, none]>, torch.result_strides = #torch.literal<[[1, 1], [1, 1]]>} : !i64_32x1, !f32_32x1
    mem.free(%arg3, %grad, %3, %4)
    %7 = prim.reshape(%5, [2, 16, 1]) : !i64_2x16x1
    mem.free(%5)
    %8 = prim.slice(%7, 0, 0, 1) : !i64_1x16x1
    %9 = prim.reshape(%8, [16, 1]) : !i64_16x1
    mem.free(%8)
    %10 = prim.reshape(%6, [2, 16, 1]) : !f32_2x16x1
    mem.free(%6)
    %11 = prim.slice(%10, 0, 0, 1) : !f32_1x16x1
    %12 = prim.reshape(%11, [16, 1]) : !f32_16x1
    mem.free(%11)
    %13, %14, %15 = func.call @chunk(%arg1, %arg2, %2, %9, %12, %12) : (!f32_1024x4, !f32_1024, !f32_16x4, !i64_16x1, !f32_16x1, !f32_16x1) -> (!f32_16x4, !f32_16x1024, !f32_1x1024)
    mem.free(%9, %12)
    %16 = prim.permute(%14, [1, 0]) : !f32_1024x16
    mem.free(%14)
    %17 = torch.aten.mm.default(%16, %2) : !f32_1024x4
    mem.free(%2, %16)
    %18 = prim.slice(%0, 0, 1, 2) : !f32_1x16x4
    mem.free(%0)
    %19 = prim.reshape(%18, [16, 4]) : !f32_16x4
    mem.free(%18)
    %20 = prim.slice(%7, 0, 1, 2) : !i64_1x16x1
    mem.free(%7)
    %21 = prim.reshape(%20, [16, 1]) : !i64_16x1
    mem.free(%20)
    %22 = prim.slice(%10, 0, 1, 2) : !f32_1x16x1
    mem.free(%10)
    %23 = prim.reshape(%22, [16, 1]) : !f32_16x1
    mem.free(%22)
    %24, %25, %26 = func.call @chunk(%arg1, %arg2, %19, %21, %23, %23) : (!f32_1024x4, !f32_1024, !f32_16x4, !i64_16x1, !f32_16x1, !f32_16x1) -> (!f32_16x4, !f32_16x1024, !f32_1x1024)
    mem.free(%arg1, %arg2, %21, %23)
    %27 = prim.permute(%25, [1, 0]) : !f32_1024x16
    mem.free(%25)
    %28 = torch.aten.addmm.default(%17, %27, %19) {mem.accumulates} : !f32_1024x4
    mem.free(%17, %19, %27)
    %29 = torch.aten.cat.default([%13, %24]) {torch.library_call} : !f32_32x4
    mem.free(%13, %24)
    %30 = torch.aten.cat.default([%15, %26]) {torch.library_call} : !f32_2x1024
    mem.free(%15, %26)
    %31 = torch.aten.sum.dim_IntList(%30, [0], keepdim = true) {torch.library_call} : !f32_1x1024
    mem.free(%30)
    %32 = prim.reshape(%31, [1024]) : !f32_1024
    mem.free(%31)
    func.return %29, %28, %32 : !f32_32x4, !f32_1024x4, !f32_1024
  }
  func.func @reference(%0: !f32_32x4_grad, %1: !f32_1024x4_grad, %2: !f32_1024_grad, %3: !i64_32)
      -> (!f32_0d_grad, !f32_32x4_grad, !f32_1024x4_grad, !f32_1024_grad, !f32_32_grad,
      !f32_32x4_grad, !f32_1024x4_grad, !f32_1024_grad, !f32_32x1024_grad, !f32_0d, !f32_32x4_grad,
      !f32_32x1024_grad, !f32_0d) attributes {torch.reference} {
    %4 = torch.aten.alias.default(%0) : !f32_32x4_grad
    %5 = torch.aten.alias.default(%1) : !f32_1024x4_grad
    %6 = torch.aten.alias.default(%2) : !f32_1024_grad
    %7 = torch.aten.linear.default(%4, %5, bias = %6) {torch.chunked} : !f32_32x1024_grad
    %8 = torch.aten._log_softmax.default(%7, 1, false) {torch.strides = #torch.literal<[[1024, 1]]>} : !f32_32x1024_grad
    %9, %10 = torch.aten.nll_loss_forward.default(%8, %3, none, 0, 3) {torch.strides = #torch.literal<[[1024, 1], [1]]>} : !f32_32_grad, !f32_0d
    %11 = torch.aten.alias.default(%0) : !f32_32x4_grad
    %12 = torch.aten.sin.default(%11) : !f32_32x4_grad
    %13 = torch.aten.alias.default(%1) : !f32_1024x4_grad
    %14 = torch.aten.alias.default(%2) : !f32_1024_grad
    %15 = torch.aten.linear.default(%12, %13, bias = %14) {torch.chunked} : !f32_32x1024_grad
    %16 = torch.aten._log_softmax.default(%15, 1, false) {torch.strides = #torch.literal<[[1024, 1]]>} : !f32_32x1024_grad
    %17, %18 = torch.aten.nll_loss_forward.default(%16, %3, none, 2, -100) {torch.strides = #torch.literal<[[1024, 1], [1]]>} : !f32_0d_grad, !f32_0d
    %19 = torch.constant(100) : !i64_static
    %20 = torch.aten.div.Tensor(%17, %19) : !f32_0d_grad
    func.return %20, %11, %13, %14, %9, %4, %5, %6, %16, %18, %12, %8, %10 : !f32_0d_grad,
        !f32_32x4_grad, !f32_1024x4_grad, !f32_1024_grad, !f32_32_grad, !f32_32x4_grad,
        !f32_1024x4_grad, !f32_1024_grad, !f32_32x1024_grad, !f32_0d, !f32_32x4_grad,
        !f32_32x1024_grad, !f32_0d
  }
  func.func @chunk(
    %arg1: !f32_1024x4,
    %arg2: !f32_1024,
    %0: !f32_16x4,
    %1: !i64_16x1,
    %2: !f32_16x1,
    %3: !f32_16x1
  ) -> (!f32_16x4, !f32_16x1024, !f32_1x1024) attributes {torch.repeated, torch.no_inline} {
    %4 = torch.aten.linear.default(%0, %arg1, bias = %arg2) : !f32_16x1024
    mem.free(%arg2, %0)
    %5 = mem.reuse_if_unique(%4, [1024, 1]) : !f32_16x1024
    %6 = mem.alloc([1024, 1]) : !f32_1x1024
    %7, %8 = fusion.launch(@fused_amax_exp_sum_log_eq_0, [%4, %1, %2, %3], outs = [%5, %6])
        {torch.strides = #torch.literal<[[1024, 1], [1, 1], [1, 1], [1, 1], none, none]>,
        torch.result_strides = #torch.literal<[[1024, 1], [1024, 1]]>,
        fusion.overwrites = #torch.literal<[0, none]>} : !f32_16x1024, !f32_1x1024
    mem.free(%1, %2, %3, %4, %5, %6)
    %9 = torch.aten.mm.default(%7, %arg1) : !f32_16x4
    mem.free(%arg1)
    func.return %9, %7, %8 : !f32_16x4, !f32_16x1024, !f32_1x1024
  }
  func.func @chunk1(%arg1: !f32_1024x4, %arg2: !f32_1024, %0: !f32_16x4, %1: !i64_16x1) -> !f32_16x1 attributes {torch.repeated, torch.no_inline} {
    %2 = torch.aten.linear.default(%0, %arg1, bias = %arg2) : !f32_16x1024
    mem.free(%arg1, %arg2, %0)
    %3 = mem.alloc([1, 1]) : !f32_16x1
    %4 = fusion.launch(@fused_amax_exp_sum_log_gather_0, [%2, %1], outs = [%3]) {torch.strides = #torch.literal<[[1024, 1], [1, 1], none]>, torch.result_strides = #torch.literal<[[1, 1]]>} : !f32_16x1
    mem.free(%1, %2, %3)
    func.return %4 : !f32_16x1
  }
  func.func @chunk2(
    %arg1: !f32_1024x4,
    %arg2: !f32_1024,
    %0: !f32_16x4,
    %1: !i64_16x1,
    %2: !i64_16x1,
    %3: !f32_16x1,
    %4: !f32_16x1
  ) -> (!f32_16x1, !f32_16x4, !f32_16x1024, !f32_1x1024) attributes
      {torch.repeated, torch.no_inline} {
    %5 = torch.aten.linear.default(%0, %arg1, bias = %arg2) : !f32_16x1024
    mem.free(%arg2, %0)
    %6 = mem.alloc([1, 1]) : !f32_16x1
    %7 = mem.reuse_if_unique(%5, [1024, 1]) : !f32_16x1024
    %8 = mem.alloc([1024, 1]) : !f32_1x1024
    %9, %10, %11 = fusion.launch(@fused_amax_exp_sum_log_gather_1, [%5, %1, %2, %3, %4],
        outs = [%6, %7, %8]) {torch.strides = #torch.literal<[[1024, 1], [1, 1], [1, 1], [1, 1],
        [1, 1], none, none, none]>,
        torch.result_strides = #torch.literal<[[1, 1], [1024, 1], [1024, 1]]>,
        fusion.overwrites = #torch.literal<[none, 0, none]>} : !f32_16x1, !f32_16x1024, !f32_1x1024
    mem.free(%1, %2, %3, %4, %5, %6, %7, %8)
    %12 = torch.aten.mm.default(%10, %arg1) : !f32_16x4
    mem.free(%arg1)
    func.return %9, %12, %10, %11 : !f32_16x1, !f32_16x4, !f32_16x1024, !f32_1x1024
  }
  func.func @recovery(
    %0: !i64_32,
    %1: !f32_32x4,
    %2: !f32_1024x4,
    %3: !f32_1024,
    %4: !f32_32x4,
    %5: !f32_1024x4
  ) -> (!f32_32x1024, !i64_32, !f32_0d, !f32_32x4, !f32_1024x4) attributes {torch.reference} {
    %6 = torch.constant(1) : !i64_static
    %7 = torch.aten.full.default([], %6, dtype = f32, device = device("cpu")) {torch.stand_in} : !f32_0d
    %8 = torch.aten.linear.default(%1, %2, bias = %3) {torch.chunked} : !f32_32x1024
    %9 = prim.amax(%8, [1]) : !f32_32x1
    %10 = prim.broadcast(%9, [32, 1024]) : !f32_32x1024
    %11 = prim.sub(%8, %10) : !f32_32x1024
    %12 = prim.exp(%11) : !f32_32x1024
    %13 = prim.sum(%12, [1]) : !f32_32x1
    %14 = prim.log(%13) : !f32_32x1
    %15 = prim.broadcast(%14, [32, 1024]) : !f32_32x1024
    %16 = prim.sub(%11, %15) : !f32_32x1024
    func.return %16, %0, %7, %4, %5 : !f32_32x1024, !i64_32, !f32_0d, !f32_32x4, !f32_1024x4
  }
  fusion.kernel(@fused_ne_where_full_neg_cast_0, strides = [[1]], result_strides = [[1, 1], [1, 1], [1, 1]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !i64_32):
    %1 = prim.reshape(%0, [32, 1]) : !i64_32x1
    %2 = torch.constant(3) : !i64_static
    %3 = prim.ne(%1, %2) : !bool_32x1
    %4 = torch.constant(0) : !i64_static
    %5 = prim.where(%3, %1, %4) : !i64_32x1
    %6 = torch.constant(-100) : !i64_static
    %7 = prim.ne(%1, %6) : !bool_32x1
    %8 = prim.where(%7, %1, %4) : !i64_32x1
    %9 = torch.constant(1.0) : !f64_static
    %10 = prim.full(%9, [], f32, device("cpu")) : !f32_0d
    %11 = prim.neg(%10) : !f32_0d
    %12 = prim.broadcast(%11, [32, 1]) : !f32_32x1
    %13 = prim.cast(%7, f32) : !f32_32x1
    %14 = prim.mul(%12, %13) : !f32_32x1
    %15 = prim.where(%7, %14, %4) : !f32_32x1
    fusion.yield(%5, %8, %15)
  } {
    loop.kernel() {
    ^bb0(
      %in0: !loop.buffer<i64>,
      %out0: !loop.buffer<i64>,
      %out1: !loop.buffer<i64>,
      %out2: !loop.buffer<f32>
    ):
      %tmp = loop.alloc(1) : !loop.buffer<f32>
      %team = loop.team(1, 64, 32768) : !loop.value<index>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %16, %17 = loop.share(1, %thread, %team) : !loop.value<index>, !loop.value<index>
        loop.parallel(1, start = %16, stops = [%17]) {
        ^bb0(%row: !loop.value<index>):
          %18 = loop.constant(3) : !loop.value<i64>
          %19 = loop.constant(0) : !loop.value<i64>
          %20 = loop.constant(-100) : !loop.value<i64>
          loop.parallel(32) {
          ^bb0(%i: !loop.value<index>):
            %21 = loop.load(%in0, %i) : !loop.value<i64>
            %22 = loop.ne(%21, %18) : !loop.value<bool>
            %23 = loop.where(%22, %21, %19) : !loop.value<i64>
            %24 = loop.ne(%21, %20) : !loop.value<bool>
            %25 = loop.where(%24, %21, %19) : !loop.value<i64>
            loop.store(%out0, %i, %23)
            loop.store(%out1, %i, %25)
          }
          %26 = loop.constant(1.0) : !loop.value<f32>
          %27 = loop.neg(%26) : !loop.value<f32>
          loop.store(%tmp, 0, %27)
          %28 = loop.constant(-100) : !loop.value<i64>
          %29 = loop.load(%tmp, 0) : !loop.value<f32>
          %30 = loop.constant(0) : !loop.value<f32>
          loop.parallel(32) {
          ^bb0(%i_1: !loop.value<index>):
            %31 = loop.load(%in0, %i_1) : !loop.value<i64>
            %32 = loop.ne(%31, %28) : !loop.value<bool>
            %33 = loop.cast(%32) : !loop.value<f32>
            %34 = loop.mul(%29, %33) : !loop.value<f32>
            %35 = loop.where(%32, %34, %30) : !loop.value<f32>
            loop.store(%out2, %i_1, %35)
          }
        }
      }
    }
  }
  fusion.kernel(@fused_neg_ne_cast_mul_where_0, strides = [[1, 1], [1]], result_strides = [[1, 1]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !f32_32x1, %1: !i64_32):
    %2 = prim.reshape(%1, [32, 1]) : !i64_32x1
    %3 = prim.neg(%0) : !f32_32x1
    %4 = torch.constant(3) : !i64_static
    %5 = prim.ne(%2, %4) : !bool_32x1
    %6 = prim.cast(%5, f32) : !f32_32x1
    %7 = prim.mul(%3, %6) : !f32_32x1
    %8 = torch.constant(0) : !i64_static
    %9 = prim.where(%5, %7, %8) : !f32_32x1
    fusion.yield(%9)
  } {
    loop.kernel() {
    ^bb0(%in0: !loop.buffer<f32>, %in1: !loop.buffer<i64>, %out0: !loop.buffer<f32>):
      %team = loop.team(32, 32, 32768) : !loop.value<index>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %10, %11 = loop.share(32, %thread, %team) : !loop.value<index>, !loop.value<index>
        %12 = loop.constant(3) : !loop.value<i64>
        %13 = loop.constant(0) : !loop.value<f32>
        loop.parallel(32, start = %10, stops = [%11]) {
        ^bb0(%i: !loop.value<index>):
          %14 = loop.load(%in1, %i) : !loop.value<i64>
          %15 = loop.ne(%14, %12) : !loop.value<bool>
          %16 = loop.load(%in0, %i) : !loop.value<f32>
          %17 = loop.neg(%16) : !loop.value<f32>
          %18 = loop.cast(%15) : !loop.value<f32>
          %19 = loop.mul(%17, %18) : !loop.value<f32>
          %20 = loop.where(%15, %19, %13) : !loop.value<f32>
          loop.store(%out0, %i, %20)
        }
      }
    }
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
  fusion.kernel(@fused_neg_ne_cast_mul_sum_0, strides = [[1, 1], [1]], result_strides = [[]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !f32_32x1, %1: !i64_32):
    %2 = prim.reshape(%1, [32, 1]) : !i64_32x1
    %3 = prim.neg(%0) : !f32_32x1
    %4 = torch.constant(-100) : !i64_static
    %5 = prim.ne(%2, %4) : !bool_32x1
    %6 = prim.cast(%5, f32) : !f32_32x1
    %7 = prim.mul(%3, %6) : !f32_32x1
    %8 = torch.constant(0) : !i64_static
    %9 = prim.where(%5, %7, %8) : !f32_32x1
    %10 = prim.sum(%9, [0]) : !f32_1x1
    %11 = prim.reshape(%10, []) : !f32_0d
    %12 = torch.constant(100) : !i64_static
    %13 = prim.div(%11, %12) : !f32_0d
    fusion.yield(%13)
  } {
    loop.kernel() {
    ^bb0(%in0: !loop.buffer<f32>, %in1: !loop.buffer<i64>, %out0: !loop.buffer<f32>):
      %tmp = loop.alloc(1) : !loop.buffer<f32>
      %team = loop.team(1, 32, 32768) : !loop.value<index>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %14, %15 = loop.share(1, %thread, %team) : !loop.value<index>, !loop.value<index>
        loop.parallel(1, start = %14, stops = [%15]) {
        ^bb0(%row: !loop.value<index>):
          %16 = loop.constant(-100) : !loop.value<i64>
          %17 = loop.constant(0) : !loop.value<f32>
          %total = loop.parallel(32, reductions = ["sum"]) : !loop.value<f64> {
          ^bb0(%i: !loop.value<index>):
            %18 = loop.load(%in1, %i) : !loop.value<i64>
            %19 = loop.ne(%18, %16) : !loop.value<bool>
            %20 = loop.load(%in0, %i) : !loop.value<f32>
            %21 = loop.neg(%20) : !loop.value<f32>
            %22 = loop.cast(%19) : !loop.value<f32>
            %23 = loop.mul(%21, %22) : !loop.value<f32>
            %24 = loop.where(%19, %23, %17) : !loop.value<f32>
            %25 = loop.cast(%24) : !loop.value<f64>
            loop.yield([%25])
          }
          %26 = loop.cast(%total) : !loop.value<f32>
          loop.store(%tmp, 0, %26)
          %27 = loop.load(%tmp, 0) : !loop.value<f32>
          %28 = loop.constant(100) : !loop.value<f32>
          %29 = loop.div(%27, %28) : !loop.value<f32>
          loop.store(%out0, 0, %29)
        }
      }
    }
  }
  fusion.kernel(@fused_div_ne_or_amax_cos_0, strides = [[], [1], [4, 1], [4, 1], [1024, 1], [4, 1]], result_strides = [[4, 1], [1024, 1], [4, 1]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !f32_0d, %1: !i64_32, %2: !f32_32x4, %3: !f32_1024x4, %4: !f32_1x1024, %5: !f32_32x4):
    %6 = prim.reshape(%1, [32, 1]) : !i64_32x1
    %7 = torch.constant(100) : !i64_static
    %8 = prim.div(%0, %7) : !f32_0d
    %9 = torch.constant(-100) : !i64_static
    %10 = prim.ne(%6, %9) : !bool_32x1
    %11 = prim.neg(%8) : !f32_0d
    %12 = prim.broadcast(%11, [32, 1]) : !f32_32x1
    %13 = prim.cast(%10, f32) : !f32_32x1
    %14 = prim.mul(%12, %13) : !f32_32x1
    %15 = torch.constant(0) : !i64_static
    %16 = prim.where(%10, %14, %15) : !f32_32x1
    %17 = prim.ne(%16, %15) : !bool_32x1
    %18 = prim.reshape(%17, [32]) : !bool_32
    %19 = prim.or(%18, %18) : !bool_32
    %20 = prim.broadcast(%8, [32]) : !f32_32
    %21 = prim.where(%19, %20, %15) : !f32_32
    %22 = prim.amax(%19, [0]) : !bool_1
    %23 = prim.reshape(%22, []) : !bool_0d
    %24 = prim.where(%23, %8, %15) : !f32_0d
    %25 = prim.reshape(%21, [32, 1]) : !f32_32x1
    %26 = prim.broadcast(%25, [32, 4]) : !f32_32x4
    %27 = prim.mul(%2, %26) : !f32_32x4
    %28 = prim.reshape(%24, [1, 1]) : !f32_1x1
    %29 = prim.broadcast(%28, [1024, 4]) : !f32_1024x4
    %30 = prim.mul(%3, %29) : !f32_1024x4
    %31 = prim.broadcast(%28, [1, 1024]) : !f32_1x1024
    %32 = prim.mul(%4, %31) : !f32_1x1024
    %33 = prim.cos(%5) : !f32_32x4
    %34 = prim.mul(%27, %33) : !f32_32x4
    fusion.yield(%30, %32, %34)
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
      %tmp_1 = loop.alloc(1) : !loop.buffer<f32>
      %tmp_2 = loop.alloc(1) : !loop.buffer<bool>
      %tmp_3 = loop.alloc(32) : !loop.buffer<f32>
      %tmp_4 = loop.alloc(1) : !loop.buffer<f32>
      %team = loop.team(1, 5280, 32768) : !loop.value<index>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %35, %36 = loop.share(1, %thread, %team) : !loop.value<index>, !loop.value<index>
        loop.parallel(1, start = %35, stops = [%36]) {
        ^bb0(%row: !loop.value<index>):
          %37 = loop.load(%in0, 0) : !loop.value<f32>
          %38 = loop.constant(100) : !loop.value<f32>
          %39 = loop.div(%37, %38) : !loop.value<f32>
          %40 = loop.neg(%39) : !loop.value<f32>
          loop.store(%tmp, 0, %39)
          loop.store(%tmp_1, 0, %40)
          %41 = loop.constant(-100) : !loop.value<i64>
          %42 = loop.load(%tmp_1, 0) : !loop.value<f32>
          %43 = loop.constant(0) : !loop.value<f32>
          %44 = loop.load(%tmp, 0) : !loop.value<f32>
          %total = loop.parallel(32, reductions = ["amax"]) : !loop.value<bool> {
          ^bb0(%i: !loop.value<index>):
            %45 = loop.load(%in1, %i) : !loop.value<i64>
            %46 = loop.ne(%45, %41) : !loop.value<bool>
            %47 = loop.cast(%46) : !loop.value<f32>
            %48 = loop.mul(%42, %47) : !loop.value<f32>
            %49 = loop.where(%46, %48, %43) : !loop.value<f32>
            %50 = loop.ne(%49, %43) : !loop.value<bool>
            %51 = loop.or(%50, %50) : !loop.value<bool>
            %52 = loop.where(%51, %44, %43) : !loop.value<f32>
            loop.store(%tmp_3, %i, %52)
            loop.yield([%51])
          }
          loop.store(%tmp_2, 0, %total)
          %53 = loop.load(%tmp_2, 0) : !loop.value<bool>
          %54 = loop.load(%tmp, 0) : !loop.value<f32>
          %55 = loop.constant(0) : !loop.value<f32>
          %56 = loop.where(%53, %54, %55) : !loop.value<f32>
          loop.store(%tmp_4, 0, %56)
          %57 = loop.load(%tmp_4, 0) : !loop.value<f32>
          loop.parallel(4096) {
          ^bb0(%i_1: !loop.value<index>):
            %58 = loop.load(%in3, %i_1) : !loop.value<f32>
            %59 = loop.mul(%58, %57) : !loop.value<f32>
            loop.store(%out0, %i_1, %59)
          }
          %60 = loop.load(%tmp_4, 0) : !loop.value<f32>
          loop.parallel(1024) {
          ^bb0(%i_2: !loop.value<index>):
            %61 = loop.load(%in4, %i_2) : !loop.value<f32>
            %62 = loop.mul(%61, %60) : !loop.value<f32>
            loop.store(%out1, %i_2, %62)
          }
          loop.parallel(32) {
          ^bb0(%i_3: !loop.value<index>):
            %63 = loop.load(%tmp_3, %i_3) : !loop.value<f32>
            loop.parallel(4) {
            ^bb0(%i_4: !loop.value<index>):
              %64 = loop.load(%in2, %i_3 * 4 + %i_4) : !loop.value<f32>
              %65 = loop.mul(%64, %63) : !loop.value<f32>
              %66 = loop.load(%in5, %i_3 * 4 + %i_4) : !loop.value<f32>
              %67 = loop.cos(%66) : !loop.value<f32>
              %68 = loop.mul(%65, %67) : !loop.value<f32>
              loop.store(%out2, %i_3 * 4 + %i_4, %68)
            }
          }
        }
      }
    }
  }
  fusion.kernel(@fused_ne_where_neg_cast_mul_0, strides = [[1], [1]], result_strides = [[1, 1], [1, 1]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !i64_32, %1: !f32_32):
    %2 = prim.reshape(%0, [32, 1]) : !i64_32x1
    %3 = prim.reshape(%1, [32, 1]) : !f32_32x1
    %4 = torch.constant(3) : !i64_static
    %5 = prim.ne(%2, %4) : !bool_32x1
    %6 = torch.constant(0) : !i64_static
    %7 = prim.where(%5, %2, %6) : !i64_32x1
    %8 = prim.neg(%3) : !f32_32x1
    %9 = prim.cast(%5, f32) : !f32_32x1
    %10 = prim.mul(%8, %9) : !f32_32x1
    %11 = prim.where(%5, %10, %6) : !f32_32x1
    fusion.yield(%7, %11)
  } {
    loop.kernel() {
    ^bb0(
      %in0: !loop.buffer<i64>,
      %in1: !loop.buffer<f32>,
      %out0: !loop.buffer<i64>,
      %out1: !loop.buffer<f32>
    ):
      %team = loop.team(32, 32, 32768) : !loop.value<index>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %12, %13 = loop.share(32, %thread, %team) : !loop.value<index>, !loop.value<index>
        %14 = loop.constant(3) : !loop.value<i64>
        %15 = loop.constant(0) : !loop.value<i64>
        %16 = loop.constant(0) : !loop.value<f32>
        loop.parallel(32, start = %12, stops = [%13]) {
        ^bb0(%i: !loop.value<index>):
          %17 = loop.load(%in0, %i) : !loop.value<i64>
          %18 = loop.ne(%17, %14) : !loop.value<bool>
          %19 = loop.where(%18, %17, %15) : !loop.value<i64>
          %20 = loop.load(%in1, %i) : !loop.value<f32>
          %21 = loop.neg(%20) : !loop.value<f32>
          %22 = loop.cast(%18) : !loop.value<f32>
          %23 = loop.mul(%21, %22) : !loop.value<f32>
          %24 = loop.where(%18, %23, %16) : !loop.value<f32>
          loop.store(%out0, %i, %19)
          loop.store(%out1, %i, %24)
        }
      }
    }
  }
  fusion.kernel(@fused_amax_exp_sum_log_eq_0, strides = [[1024, 1], [1, 1], [1, 1], [1, 1]], result_strides = [[1024, 1], [1024, 1]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !f32_16x1024, %1: !i64_16x1, %2: !f32_16x1, %3: !f32_16x1):
    %4 = prim.amax(%0, [1]) : !f32_16x1
    %5 = prim.broadcast(%4, [16, 1024]) : !f32_16x1024
    %6 = prim.sub(%0, %5) : !f32_16x1024
    %7 = prim.exp(%6) : !f32_16x1024
    %8 = prim.sum(%7, [1]) : !f32_16x1
    %9 = prim.log(%8) : !f32_16x1
    %10 = prim.broadcast(%9, [16, 1024]) : !f32_16x1024
    %11 = prim.sub(%6, %10) : !f32_16x1024
    %12 = prim.iota(1024, device("cpu")) : !i64_1024
    %13 = prim.broadcast(%12, [16, 1024]) : !i64_16x1024
    %14 = prim.broadcast(%1, [16, 1024]) : !i64_16x1024
    %15 = prim.eq(%13, %14) : !bool_16x1024
    %16 = prim.broadcast(%2, [16, 1024]) : !f32_16x1024
    %17 = torch.constant(0) : !i64_static
    %18 = prim.where(%15, %16, %17) : !f32_16x1024
    %19 = prim.exp(%11) : !f32_16x1024
    %20 = prim.broadcast(%3, [16, 1024]) : !f32_16x1024
    %21 = prim.mul(%19, %20) : !f32_16x1024
    %22 = prim.sub(%18, %21) : !f32_16x1024
    %23 = prim.sum(%22, [0]) : !f32_1x1024
    fusion.yield(%22, %23)
  } {
    loop.kernel() {
    ^bb0(
      %in0: !loop.buffer<f32>,
      %in1: !loop.buffer<i64>,
      %in2: !loop.buffer<f32>,
      %in3: !loop.buffer<f32>,
      %out0: !loop.buffer<f32>,
      %out1: !loop.buffer<f32>
    ):
      %team = loop.team(16, 49152, 32768) : !loop.value<index>
      %tmp = loop.alloc(%team * 64) : !loop.buffer<f32>
      %tmp_1 = loop.alloc(%team * 64) : !loop.buffer<f32>
      %tmp_2 = loop.alloc(%team * 64) : !loop.buffer<f32>
      %running = loop.alloc(%team * 1024) : !loop.buffer<f64>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %24 = loop.constant(0) : !loop.value<f64>
        loop.parallel(1024) {
        ^bb0(%i: !loop.value<index>):
          loop.store(%running, %i + %thread * 1024, %24)
        }
        %25, %26 = loop.share(16, %thread, %team) : !loop.value<index>, !loop.value<index>
        %27 = loop.constant(0) : !loop.value<f32>
        loop.for(16, start = %25, stops = [%26]) {
        ^bb0(%row: !loop.value<index>):
          %total = loop.parallel(1024, reductions = ["amax"]) : !loop.value<f32> {
          ^bb0(%i_1: !loop.value<index>):
            %28 = loop.load(%in0, %row * 1024 + %i_1) : !loop.value<f32>
            loop.yield([%28])
          }
          loop.store(%tmp, %thread * 64, %total)
          %29 = loop.load(%tmp, %thread * 64) : !loop.value<f32>
          %total_1 = loop.parallel(1024, reductions = ["sum"]) : !loop.value<f64> {
          ^bb0(%i_2: !loop.value<index>):
            %30 = loop.load(%in0, %row * 1024 + %i_2) : !loop.value<f32>
            %31 = loop.sub(%30, %29) : !loop.value<f32>
            %32 = loop.exp(%31) : !loop.value<f32>
            %33 = loop.cast(%32) : !loop.value<f64>
            loop.yield([%33])
          }
          %34 = loop.cast(%total_1) : !loop.value<f32>
          loop.store(%tmp_1, %thread * 64, %34)
          %35 = loop.load(%tmp_1, %thread * 64) : !loop.value<f32>
          %36 = loop.log(%35) : !loop.value<f32>
          loop.store(%tmp_2, %thread * 64, %36)
          %37 = loop.load(%in1, %row) : !loop.value<i64>
          %38 = loop.load(%in2, %row) : !loop.value<f32>
          %39 = loop.load(%tmp, %thread * 64) : !loop.value<f32>
          %40 = loop.load(%tmp_2, %thread * 64) : !loop.value<f32>
          %41 = loop.load(%in3, %row) : !loop.value<f32>
          loop.for(1024, step = 256) {
          ^bb0(%tile: !loop.value<index>):
            loop.prefetch(%in0, %row * 1024 + %tile + 1024, 256)
            loop.parallel(1024, start = %tile, stops = [%tile + 256]) {
            ^bb0(%i_3: !loop.value<index>):
              %42 = loop.index(%i_3) : !loop.value<i64>
              %43 = loop.eq(%42, %37) : !loop.value<bool>
              %44 = loop.where(%43, %38, %27) : !loop.value<f32>
              %45 = loop.load(%in0, %row * 1024 + %i_3) : !loop.value<f32>
              %46 = loop.sub(%45, %39) : !loop.value<f32>
              %47 = loop.sub(%46, %40) : !loop.value<f32>
              %48 = loop.exp(%47) : !loop.value<f32>
              %49 = loop.mul(%48, %41) : !loop.value<f32>
              %50 = loop.sub(%44, %49) : !loop.value<f32>
              loop.store(%out0, %row * 1024 + %i_3, %50)
              %51 = loop.cast(%50) : !loop.value<f64>
              %52 = loop.load(%running, %i_3 + %thread * 1024) : !loop.value<f64>
              %53 = loop.add(%52, %51) : !loop.value<f64>
              loop.store(%running, %i_3 + %thread * 1024, %53)
            }
          }
        }
      }
      loop.for(16, start = 1, stops = [%team]) {
      ^bb0(%thread_1: !loop.value<index>):
        loop.parallel(1024) {
        ^bb0(%i_4: !loop.value<index>):
          %54 = loop.load(%running, %i_4 + %thread_1 * 1024) : !loop.value<f64>
          %55 = loop.load(%running, %i_4) : !loop.value<f64>
          %56 = loop.add(%55, %54) : !loop.value<f64>
          loop.store(%running, %i_4, %56)
        }
      }
      loop.parallel(1024) {
      ^bb0(%i_5: !loop.value<index>):
        %57 = loop.load(%running, %i_5) : !loop.value<f64>
        %58 = loop.cast(%57) : !loop.value<f32>
        loop.store(%out1, %i_5, %58)
      }
    }
  }
  fusion.kernel(@fused_amax_exp_sum_log_gather_0, strides = [[1024, 1], [1, 1]], result_strides = [[1, 1]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !f32_16x1024, %1: !i64_16x1):
    %2 = prim.amax(%0, [1]) : !f32_16x1
    %3 = prim.broadcast(%2, [16, 1024]) : !f32_16x1024
    %4 = prim.sub(%0, %3) : !f32_16x1024
    %5 = prim.exp(%4) : !f32_16x1024
    %6 = prim.sum(%5, [1]) : !f32_16x1
    %7 = prim.log(%6) : !f32_16x1
    %8 = prim.broadcast(%7, [16, 1024]) : !f32_16x1024
    %9 = prim.sub(%4, %8) : !f32_16x1024
    %10 = prim.gather(%9, 1, %1) : !f32_16x1
    fusion.yield(%10)
  } {
    loop.kernel() {
    ^bb0(%in0: !loop.buffer<f32>, %in1: !loop.buffer<i64>, %out0: !loop.buffer<f32>):
      %team = loop.team(16, 32768, 32768) : !loop.value<index>
      %tmp = loop.alloc(%team * 64) : !loop.buffer<f32>
      %tmp_1 = loop.alloc(%team * 64) : !loop.buffer<f32>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %11, %12 = loop.share(16, %thread, %team) : !loop.value<index>, !loop.value<index>
        %13 = loop.constant(0) : !loop.value<i64>
        %14 = loop.constant(1024) : !loop.value<i64>
        loop.for(16, start = %11, stops = [%12]) {
        ^bb0(%row: !loop.value<index>):
          %total = loop.parallel(1024, reductions = ["amax"]) : !loop.value<f32> {
          ^bb0(%i: !loop.value<index>):
            %15 = loop.load(%in0, %row * 1024 + %i) : !loop.value<f32>
            loop.yield([%15])
          }
          loop.store(%tmp, %thread * 64, %total)
          %16 = loop.load(%tmp, %thread * 64) : !loop.value<f32>
          %total_1 = loop.for(1024, reductions = ["sum"], step = 256) : !loop.value<f64> {
          ^bb0(%tile: !loop.value<index>):
            loop.prefetch(%in0, %row * 1024 + %tile + 1024, 256)
            %total_2 = loop.parallel(1024, start = %tile, stops = [%tile + 256], reductions = ["sum"]) : !loop.value<f64> {
            ^bb0(%i_1: !loop.value<index>):
              %17 = loop.load(%in0, %row * 1024 + %i_1) : !loop.value<f32>
              %18 = loop.sub(%17, %16) : !loop.value<f32>
              %19 = loop.exp(%18) : !loop.value<f32>
              %20 = loop.cast(%19) : !loop.value<f64>
              loop.yield([%20])
            }
            loop.yield([%total_2])
          }
          %21 = loop.cast(%total_1) : !loop.value<f32>
          loop.store(%tmp_1, %thread * 64, %21)
          %22 = loop.load(%in1, %row) : !loop.value<i64>
          %23 = loop.ge(%22, %13) : !loop.value<bool>
          %24 = loop.lt(%22, %14) : !loop.value<bool>
          %25 = loop.and(%23, %24) : !loop.value<bool>
          %26 = loop.check(%22, %25) : !loop.value<i64>
          %27 = loop.load(%in0, %row * 1024 + %26) : !loop.value<f32>
          %28 = loop.load(%tmp, %thread * 64) : !loop.value<f32>
          %29 = loop.sub(%27, %28) : !loop.value<f32>
          %30 = loop.load(%tmp_1, %thread * 64) : !loop.value<f32>
          %31 = loop.log(%30) : !loop.value<f32>
          %32 = loop.sub(%29, %31) : !loop.value<f32>
          loop.store(%out0, %row, %32)
        }
      }
    }
  }
  fusion.kernel(@fused_amax_exp_sum_log_gather_1, strides = [[1024, 1], [1, 1], [1, 1], [1, 1], [1, 1]], result_strides = [[1, 1], [1024, 1], [1024, 1]]) {fusion.target = "c", fusion.stage = "hoist"} {
  ^bb0(%0: !f32_16x1024, %1: !i64_16x1, %2: !i64_16x1, %3: !f32_16x1, %4: !f32_16x1):
    %5 = prim.amax(%0, [1]) : !f32_16x1
    %6 = prim.broadcast(%5, [16, 1024]) : !f32_16x1024
    %7 = prim.sub(%0, %6) : !f32_16x1024
    %8 = prim.exp(%7) : !f32_16x1024
    %9 = prim.sum(%8, [1]) : !f32_16x1
    %10 = prim.log(%9) : !f32_16x1
    %11 = prim.broadcast(%10, [16, 1024]) : !f32_16x1024
    %12 = prim.sub(%7, %11) : !f32_16x1024
    %13 = prim.gather(%12, 1, %1) : !f32_16x1
    %14 = prim.iota(1024, device("cpu")) : !i64_1024
    %15 = prim.broadcast(%14, [16, 1024]) : !i64_16x1024
    %16 = prim.broadcast(%2, [16, 1024]) : !i64_16x1024
    %17 = prim.eq(%15, %16) : !bool_16x1024
    %18 = prim.broadcast(%3, [16, 1024]) : !f32_16x1024
    %19 = torch.constant(0) : !i64_static
    %20 = prim.where(%17, %18, %19) : !f32_16x1024
    %21 = prim.exp(%12) : !f32_16x1024
    %22 = prim.broadcast(%4, [16, 1024]) : !f32_16x1024
    %23 = prim.mul(%21, %22) : !f32_16x1024
    %24 = prim.sub(%20, %23) : !f32_16x1024
    %25 = prim.sum(%24, [0]) : !f32_1x1024
    fusion.yield(%13, %24, %25)
  } {
    loop.kernel() {
    ^bb0(
      %in0: !loop.buffer<f32>,
      %in1: !loop.buffer<i64>,
      %in2: !loop.buffer<i64>,
      %in3: !loop.buffer<f32>,
      %in4: !loop.buffer<f32>,
      %out0: !loop.buffer<f32>,
      %out1: !loop.buffer<f32>,
      %out2: !loop.buffer<f32>
    ):
      %team = loop.team(16, 49152, 32768) : !loop.value<index>
      %tmp = loop.alloc(%team * 64) : !loop.buffer<f32>
      %tmp_1 = loop.alloc(%team * 64) : !loop.buffer<f32>
      %tmp_2 = loop.alloc(%team * 64) : !loop.buffer<f32>
      %running = loop.alloc(%team * 1024) : !loop.buffer<f64>
      loop.spawn(%team) {
      ^bb0(%thread: !loop.value<index>):
        %26 = loop.constant(0) : !loop.value<f64>
        loop.parallel(1024) {
        ^bb0(%i: !loop.value<index>):
          loop.store(%running, %i + %thread * 1024, %26)
        }
        %27, %28 = loop.share(16, %thread, %team) : !loop.value<index>, !loop.value<index>
        %29 = loop.constant(0) : !loop.value<i64>
        %30 = loop.constant(1024) : !loop.value<i64>
        %31 = loop.constant(0) : !loop.value<f32>
        loop.for(16, start = %27, stops = [%28]) {
        ^bb0(%row: !loop.value<index>):
          %total = loop.parallel(1024, reductions = ["amax"]) : !loop.value<f32> {
          ^bb0(%i_1: !loop.value<index>):
            %32 = loop.load(%in0, %row * 1024 + %i_1) : !loop.value<f32>
            loop.yield([%32])
          }
          loop.store(%tmp, %thread * 64, %total)
          %33 = loop.load(%tmp, %thread * 64) : !loop.value<f32>
          %total_1 = loop.parallel(1024, reductions = ["sum"]) : !loop.value<f64> {
          ^bb0(%i_2: !loop.value<index>):
            %34 = loop.load(%in0, %row * 1024 + %i_2) : !loop.value<f32>
            %35 = loop.sub(%34, %33) : !loop.value<f32>
            %36 = loop.exp(%35) : !loop.value<f32>
            %37 = loop.cast(%36) : !loop.value<f64>
            loop.yield([%37])
          }
          %38 = loop.cast(%total_1) : !loop.value<f32>
          loop.store(%tmp_1, %thread * 64, %38)
          %39 = loop.load(%tmp_1, %thread * 64) : !loop.value<f32>
          %40 = loop.log(%39) : !loop.value<f32>
          %41 = loop.load(%in1, %row) : !loop.value<i64>
          %42 = loop.ge(%41, %29) : !loop.value<bool>
          %43 = loop.lt(%41, %30) : !loop.value<bool>
          %44 = loop.and(%42, %43) : !loop.value<bool>
          %45 = loop.check(%41, %44) : !loop.value<i64>
          %46 = loop.load(%in0, %row * 1024 + %45) : !loop.value<f32>
          %47 = loop.load(%tmp, %thread * 64) : !loop.value<f32>
          %48 = loop.sub(%46, %47) : !loop.value<f32>
          %49 = loop.sub(%48, %40) : !loop.value<f32>
          loop.store(%tmp_2, %thread * 64, %40)
          loop.store(%out0, %row, %49)
          %50 = loop.load(%in2, %row) : !loop.value<i64>
          %51 = loop.load(%in3, %row) : !loop.value<f32>
          %52 = loop.load(%tmp, %thread * 64) : !loop.value<f32>
          %53 = loop.load(%tmp_2, %thread * 64) : !loop.value<f32>
          %54 = loop.load(%in4, %row) : !loop.value<f32>
          loop.for(1024, step = 256) {
          ^bb0(%tile: !loop.value<index>):
            loop.prefetch(%in0, %row * 1024 + %tile + 1024, 256)
            loop.parallel(1024, start = %tile, stops = [%tile + 256]) {
            ^bb0(%i_3: !loop.value<index>):
              %55 = loop.index(%i_3) : !loop.value<i64>
              %56 = loop.eq(%55, %50) : !loop.value<bool>
              %57 = loop.where(%56, %51, %31) : !loop.value<f32>
              %58 = loop.load(%in0, %row * 1024 + %i_3) : !loop.value<f32>
              %59 = loop.sub(%58, %52) : !loop.value<f32>
              %60 = loop.sub(%59, %53) : !loop.value<f32>
              %61 = loop.exp(%60) : !loop.value<f32>
              %62 = loop.mul(%61, %54) : !loop.value<f32>
              %63 = loop.sub(%57, %62) : !loop.value<f32>
              loop.store(%out1, %row * 1024 + %i_3, %63)
              %64 = loop.cast(%63) : !loop.value<f64>
              %65 = loop.load(%running, %i_3 + %thread * 1024) : !loop.value<f64>
              %66 = loop.add(%65, %64) : !loop.value<f64>
              loop.store(%running, %i_3 + %thread * 1024, %66)
            }
          }
        }
      }
      loop.for(16, start = 1, stops = [%team]) {
      ^bb0(%thread_1: !loop.value<index>):
        loop.parallel(1024) {
        ^bb0(%i_4: !loop.value<index>):
          %67 = loop.load(%running, %i_4 + %thread_1 * 1024) : !loop.value<f64>
          %68 = loop.load(%running, %i_4) : !loop.value<f64>
          %69 = loop.add(%68, %67) : !loop.value<f64>
          loop.store(%running, %i_4, %69)
        }
      }
      loop.parallel(1024) {
      ^bb0(%i_5: !loop.value<index>):
        %70 = loop.load(%running, %i_5) : !loop.value<f64>
        %71 = loop.cast(%70) : !loop.value<f32>
        loop.store(%out2, %i_5, %71)
      }
    }
  }
}
