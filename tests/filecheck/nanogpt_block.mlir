// RUN: ir-opt %s -p canonicalize,autodiff,decompose,canonicalize,cse,rematerialize,canonicalize,cse,fuse,schedule | filecheck %s
// RUN: ir-opt %s -p canonicalize,autodiff,decompose,canonicalize,cse,rematerialize,canonicalize,cse,fuse,schedule | filecheck %s --check-prefix=SCALARS --strict-whitespace

// A nanoGPT block: LayerNorm, qkv, causal attention with dropout, dropout + residual, GELU MLP.

// No scalar is an argument of a function or a kernel, so none crosses to backward. Nor does any
// stand between kernels, which is where four spaces of indentation would put it.
// SCALARS: func.func @main
// SCALARS-NOT: {{(func.func|\^bb0|func.return|\n    %).*!torch.scalar}}
// SCALARS: func.func @reference

// CHECK-LABEL: func.func @forward
// Scale, mask, softmax and dropout are one kernel.
// CHECK: torch.constant(0.353553{{[0-9]*}})
// CHECK-NOT: fusion.yield
// CHECK: prim.exp
// CHECK-NOT: fusion.yield
// CHECK: torch.constant(1.111111{{[0-9]*}})
// CHECK: torch.aten.bmm
// So are dropout, the residual and the LayerNorm with its epsilon.
// CHECK: torch.constant(1.111111{{[0-9]*}})
// CHECK-NOT: fusion.yield
// CHECK: prim.rsqrt
// So is GELU.
// CHECK: fusion.region
// CHECK-NOT: fusion.yield
// CHECK: prim.erf
// CHECK-NOT: fusion.region
// CHECK: torch.aten.linear

// CHECK-LABEL: func.func @backward
// The gradients of dropout, softmax and the scale are one kernel, which has its own constants.
// CHECK: torch.aten.bmm
// CHECK: torch.constant(1.111111{{[0-9]*}})
// CHECK-NOT: fusion.yield
// CHECK: prim.sum
// CHECK-NOT: fusion.region
// CHECK: torch.aten.bmm
// CHECK-LABEL: func.func @reference

builtin.module {
  func.func @main(%arg0: !torch.tensor<[2, 16, 32], f32, "cpu", grad>, %ln1_weight: !torch.tensor<[32], f32, "cpu", grad>, %ln1_bias: !torch.tensor<[32], f32, "cpu", grad>, %qkv_weight: !torch.tensor<[96, 32], f32, "cpu", grad>, %qkv_bias: !torch.tensor<[96], f32, "cpu", grad>, %mask: !torch.tensor<[1, 1, 16, 16], f32, "cpu">, %proj_weight: !torch.tensor<[32, 32], f32, "cpu", grad>, %proj_bias: !torch.tensor<[32], f32, "cpu", grad>, %ln2_weight: !torch.tensor<[32], f32, "cpu", grad>, %ln2_bias: !torch.tensor<[32], f32, "cpu", grad>, %fc_weight: !torch.tensor<[128, 32], f32, "cpu", grad>, %fc_bias: !torch.tensor<[128], f32, "cpu", grad>, %out_weight: !torch.tensor<[32, 128], f32, "cpu", grad>, %out_bias: !torch.tensor<[32], f32, "cpu", grad>) -> !torch.tensor<[2, 16, 32], f32, "cpu", grad> {
    %0, %1, %2 = torch.aten.native_layer_norm.default(%arg0, [32], %ln1_weight, %ln1_bias, 1.0e-05) {torch.strides = #torch.literal<[[512, 32, 1], [1], [1]]>} : !torch.tensor<[2, 16, 32], f32, "cpu", grad>, !torch.tensor<[2, 16, 1], f32, "cpu">, !torch.tensor<[2, 16, 1], f32, "cpu">
    %3 = torch.aten.linear.default(%0, %qkv_weight, bias = %qkv_bias) : !torch.tensor<[2, 16, 96], f32, "cpu", grad>
    %4, %5, %6 = torch.aten.split.Tensor(%3, 32, dim = 2) : !torch.tensor<[2, 16, 32], f32, "cpu", grad>, !torch.tensor<[2, 16, 32], f32, "cpu", grad>, !torch.tensor<[2, 16, 32], f32, "cpu", grad>
    %7 = torch.aten.view.default(%4, [2, 16, 4, 8]) : !torch.tensor<[2, 16, 4, 8], f32, "cpu", grad>
    %8 = torch.aten.transpose.int(%7, 1, 2) : !torch.tensor<[2, 4, 16, 8], f32, "cpu", grad>
    %9 = torch.aten.expand.default(%8, [2, 4, 16, 8]) : !torch.tensor<[2, 4, 16, 8], f32, "cpu", grad>
    %10 = torch.aten.clone.default(%9, memory_format = contiguous_format) : !torch.tensor<[2, 4, 16, 8], f32, "cpu", grad>
    %11 = torch.aten.view.default(%10, [8, 16, 8]) : !torch.tensor<[8, 16, 8], f32, "cpu", grad>
    %12 = torch.aten.view.default(%5, [2, 16, 4, 8]) : !torch.tensor<[2, 16, 4, 8], f32, "cpu", grad>
    %13 = torch.aten.transpose.int(%12, 1, 2) : !torch.tensor<[2, 4, 16, 8], f32, "cpu", grad>
    %14 = torch.aten.transpose.int(%13, -2, -1) : !torch.tensor<[2, 4, 8, 16], f32, "cpu", grad>
    %15 = torch.aten.expand.default(%14, [2, 4, 8, 16]) : !torch.tensor<[2, 4, 8, 16], f32, "cpu", grad>
    %16 = torch.aten.clone.default(%15, memory_format = contiguous_format) : !torch.tensor<[2, 4, 8, 16], f32, "cpu", grad>
    %17 = torch.aten.view.default(%16, [8, 8, 16]) : !torch.tensor<[8, 8, 16], f32, "cpu", grad>
    %18 = torch.aten.bmm.default(%11, %17) : !torch.tensor<[8, 16, 16], f32, "cpu", grad>
    %19 = torch.aten.view.default(%18, [2, 4, 16, 16]) : !torch.tensor<[2, 4, 16, 16], f32, "cpu", grad>
    %20 = torch.constant(0.35355339059327373) : !torch.scalar<f64, static>
    %21 = torch.aten.mul.Tensor(%19, %20) : !torch.tensor<[2, 4, 16, 16], f32, "cpu", grad>
    %22 = torch.aten.alias.default(%mask) : !torch.tensor<[1, 1, 16, 16], f32, "cpu">
    %23 = torch.constant(0) : !torch.scalar<i64, static>
    %24 = torch.aten.eq.Scalar(%22, %23) : !torch.tensor<[1, 1, 16, 16], bool, "cpu">
    %25 = torch.constant(-inf) : !torch.scalar<f64, static>
    %26 = torch.aten.masked_fill.Scalar(%21, %24, %25) : !torch.tensor<[2, 4, 16, 16], f32, "cpu", grad>
    %27 = torch.aten._softmax.default(%26, -1, false) {torch.strides = #torch.literal<[[1024, 256, 16, 1]]>} : !torch.tensor<[2, 4, 16, 16], f32, "cpu", grad>
    %28, %29 = torch.aten.native_dropout.default(%27, 0.1, true) {torch.strides = #torch.literal<[[1024, 256, 16, 1]]>} : !torch.tensor<[2, 4, 16, 16], f32, "cpu", grad>, !torch.tensor<[2, 4, 16, 16], bool, "cpu">
    %30 = torch.aten.view.default(%6, [2, 16, 4, 8]) : !torch.tensor<[2, 16, 4, 8], f32, "cpu", grad>
    %31 = torch.aten.transpose.int(%30, 1, 2) : !torch.tensor<[2, 4, 16, 8], f32, "cpu", grad>
    %32 = torch.aten.expand.default(%31, [2, 4, 16, 8]) : !torch.tensor<[2, 4, 16, 8], f32, "cpu", grad>
    %33 = torch.aten.clone.default(%32, memory_format = contiguous_format) : !torch.tensor<[2, 4, 16, 8], f32, "cpu", grad>
    %34 = torch.aten.view.default(%33, [8, 16, 8]) : !torch.tensor<[8, 16, 8], f32, "cpu", grad>
    %35 = torch.aten.expand.default(%28, [2, 4, 16, 16]) : !torch.tensor<[2, 4, 16, 16], f32, "cpu", grad>
    %36 = torch.aten.view.default(%35, [8, 16, 16]) : !torch.tensor<[8, 16, 16], f32, "cpu", grad>
    %37 = torch.aten.bmm.default(%36, %34) : !torch.tensor<[8, 16, 8], f32, "cpu", grad>
    %38 = torch.aten.view.default(%37, [2, 4, 16, 8]) : !torch.tensor<[2, 4, 16, 8], f32, "cpu", grad>
    %39 = torch.aten.transpose.int(%38, 1, 2) : !torch.tensor<[2, 16, 4, 8], f32, "cpu", grad>
    %40 = torch.aten.clone.default(%39, memory_format = contiguous_format) : !torch.tensor<[2, 16, 4, 8], f32, "cpu", grad>
    %41 = torch.aten.view.default(%40, [2, 16, 32]) : !torch.tensor<[2, 16, 32], f32, "cpu", grad>
    %42 = torch.aten.linear.default(%41, %proj_weight, bias = %proj_bias) : !torch.tensor<[2, 16, 32], f32, "cpu", grad>
    %43, %44 = torch.aten.native_dropout.default(%42, 0.1, true) {torch.strides = #torch.literal<[[512, 32, 1]]>} : !torch.tensor<[2, 16, 32], f32, "cpu", grad>, !torch.tensor<[2, 16, 32], bool, "cpu">
    %45 = torch.aten.add.Tensor(%arg0, %43) : !torch.tensor<[2, 16, 32], f32, "cpu", grad>
    %46, %47, %48 = torch.aten.native_layer_norm.default(%45, [32], %ln2_weight, %ln2_bias, 1.0e-05) {torch.strides = #torch.literal<[[512, 32, 1], [1], [1]]>} : !torch.tensor<[2, 16, 32], f32, "cpu", grad>, !torch.tensor<[2, 16, 1], f32, "cpu">, !torch.tensor<[2, 16, 1], f32, "cpu">
    %49 = torch.aten.linear.default(%46, %fc_weight, bias = %fc_bias) : !torch.tensor<[2, 16, 128], f32, "cpu", grad>
    %50 = torch.aten.gelu.default(%49) : !torch.tensor<[2, 16, 128], f32, "cpu", grad>
    %51 = torch.aten.linear.default(%50, %out_weight, bias = %out_bias) : !torch.tensor<[2, 16, 32], f32, "cpu", grad>
    %52, %53 = torch.aten.native_dropout.default(%51, 0.1, true) {torch.strides = #torch.literal<[[512, 32, 1]]>} : !torch.tensor<[2, 16, 32], f32, "cpu", grad>, !torch.tensor<[2, 16, 32], bool, "cpu">
    %54 = torch.aten.add.Tensor(%45, %52) : !torch.tensor<[2, 16, 32], f32, "cpu", grad>
    %55 = torch.result(%54, strides = [512, 32, 1]) : !torch.tensor<[2, 16, 32], f32, "cpu", grad>
    func.return %55 : !torch.tensor<[2, 16, 32], f32, "cpu", grad>
  }
}
