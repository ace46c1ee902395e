// RUN: ir-opt %s --split-input-file -p autodiff --check | filecheck %s

!t = !torch.tensor<[4], f32, "cpu">
!g = !torch.tensor<[4], f32, "cpu", grad>

// CHECK-LABEL: @main(%exponent
// CHECK: %[[Y:.*]] = torch.attach(@backward, [%{{.*}}], [%exponent], [%{{.*}}]{{.*}} : !f32_4_grad
// CHECK-NEXT: func.return %[[Y]]
// CHECK: @forward(
// CHECK-NOT: _grad
// CHECK: @backward(%[[OUT:[^:]*]]: {{.*}}, %[[GRAD:[^:]*]]:
// CHECK-NEXT: %[[SHARE:.*]] = prim.mul(%[[GRAD]], %[[OUT]])
// CHECK-NEXT: func.return %[[SHARE]]
func.func @main(%exponent: !g) -> !g {
  %0 = prim.exp(%exponent) : !g
  func.return %0 : !g
}

// -----

!t = !torch.tensor<[4], f32, "cpu">

// CHECK-LABEL: @main(%no_grad
// CHECK-NEXT: prim.exp(%no_grad)
// CHECK-NOT: @backward
func.func @main(%no_grad: !t) -> !t {
  %0 = prim.exp(%no_grad) : !t
  func.return %0 : !t
}

// -----

!g = !torch.tensor<[4], f32, "cpu", grad>

// A static scalar is written again in backward, which takes only the gradient.
// CHECK-LABEL: @main(%halved
// CHECK: @backward(%[[GRAD:[^:]*]]: !f32_4) ->
// CHECK-NEXT: %[[HALF:.*]] = torch.constant(0.5) : !f64_static
// CHECK-NEXT: mul.Tensor(%[[GRAD]], %[[HALF]])
func.func @main(%halved: !g) -> !g {
  %c = torch.constant(0.5) : !torch.scalar<f64, static>
  %0 = torch.aten.mul.Tensor(%halved, %c) : !g
  func.return %0 : !g
}

// -----

!g = !torch.tensor<[4], f32, "cpu", grad>

// A symbolic one is passed.
// CHECK-LABEL: @main(%scaled
// CHECK: @backward(%[[K:[^:]*]]: !f64_symbolic, %[[GRAD:[^:]*]]:
// CHECK-NEXT: mul.Tensor(%[[GRAD]], %[[K]])
func.func @main(%scaled: !g, %k: !torch.scalar<f64, symbolic> {torch.symbol = "k0"}) -> !g {
  %0 = torch.aten.mul.Tensor(%scaled, %k) : !g
  func.return %0 : !g
}

// -----

!t = !torch.tensor<[4], f32, "cpu">
!g = !torch.tensor<[4], f32, "cpu", grad>

// CHECK-LABEL: @main(%kept
// CHECK: torch.attach(@backward, [%{{[^,]*}}], [%kept], [
func.func @main(%kept: !g, %detached: !g) -> !g {
  %0 = torch.aten.detach.default(%detached) : !t
  %1 = prim.mul(%kept, %0) : !g
  func.return %1 : !g
}

// -----

!g = !torch.tensor<[4], f32, "cpu", grad>

// Outputs that share nothing get a node each.
// CHECK-LABEL: @main(%left
// CHECK-DAG: torch.attach(@{{backward[0-9]*}}, [%{{[^,]*}}], [%left], [
// CHECK-DAG: torch.attach(@{{backward[0-9]*}}, [%{{[^,]*}}], [%right], [
func.func @main(%left: !g, %right: !g) -> (!g, !g) {
  %0 = prim.sin(%left) : !g
  %1 = prim.cos(%right) : !g
  func.return %0, %1 : !g, !g
}

// -----

!g = !torch.tensor<[4], f32, "cpu", grad>
!wide = !torch.tensor<[3, 4], f32, "cpu", grad>

// CHECK-LABEL: @main(%repeated
// CHECK: @backward(%[[GRAD:[^:]*]]:
// CHECK-NEXT: sum.dim_IntList(%[[GRAD]], [0]
func.func @main(%repeated: !g) -> !wide {
  %0 = prim.broadcast(%repeated, [3, 4]) : !wide
  func.return %0 : !wide
}

// -----

!g = !torch.tensor<[4], f32, "cpu", grad>

// An op with no rule of ours gets PyTorch's formula.
// CHECK-LABEL: @main(%recorded
// CHECK: @backward(
// CHECK: torch.aten.digamma.default
func.func @main(%recorded: !g) -> !g {
  %0 = torch.aten.lgamma.default(%recorded) : !g
  func.return %0 : !g
}

// -----

!g = !torch.tensor<[4], f32, "cpu", grad>
!site = !torch.tensor<[0], f32, "cpu">

// A node ends at a hooked value, which needs no data. The earlier branch runs after the hook.
// CHECK-LABEL: @main(%branch
// CHECK: %[[EARLIER:.*]] = torch.attach(@{{.*}}, [none], [%branch],
// CHECK-NEXT: %[[HOOKED:.*]] = torch.attach(@{{.*}}, [none], [%hooked],
// CHECK-NEXT: torch.hook_site([%[[HOOKED]]])
// CHECK-NEXT: torch.attach(@{{.*}}, [%{{.*}}], [%[[HOOKED]], %[[EARLIER]]],
func.func @main(%branch: !g, %hooked: !g) -> (!site, !g) {
  %0 = prim.exp(%branch) : !g
  %1 = prim.exp(%hooked) : !g
  %2 = prim.mul(%0, %1) : !g
  %3 = torch.hook_site([%1]) : !site
  func.return %3, %2 : !site, !g
}
