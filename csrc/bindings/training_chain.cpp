// A training chain's forward pass, and its backward pass, each in one call. ops/conv/chain_plan.py has
// checked the layers and worked out the steps. Convolutions that torch computes are calls back into Python.
#include "bindings/batch_norm.h"
#include "bindings/chain_pass.h"
#include "common/bn_relu_pool.h"
#include "common/first_layer.h"
#include "cuda/conv_tensor_core.h"

namespace dcf {
namespace {

// A chain's maps are numbered: its input, a residual from outside it, then each step's output.
constexpr int kInput = 0, kResidual = 1, kFirstOutput = 2;
constexpr size_t kTensorCoreAlignment = 16;

// `Step` in ops/conv/chain_plan.py.
struct Step {
  bool is_first_layer, is_on_tensor_cores, is_remade;
  int source;
  std::optional<int> residual;
  bool relu;
  Pool pool;
  float eps, momentum;
  Layout x, y, out, filters, rounded_filters, vector;
  MapShape shape;  // of y
  int64_t mean_at, variance_at, grad_weight_at, grad_bias_at;
  py::object convolution, forward_choice, filter_gradient_choice, input_gradient_choice;

  explicit Step(const py::object& step)
      : x(step.attr("x")),
        y(step.attr("y")),
        out(step.attr("out")),
        filters(step.attr("filters")),
        rounded_filters(step.attr("rounded_filters")),
        vector(step.attr("vector")),
        shape{y.shape[0], y.shape[2], y.shape[3], y.shape[1]},
        convolution(step.attr("convolution")) {
    const py::object link = step.attr("link"), choices = step.attr("choices");
    const auto kernel = step.attr("kernel").attr("name").cast<std::string>();
    is_first_layer = kernel == "FIRST_LAYER";
    is_on_tensor_cores = kernel == "TENSOR_CORES";
    is_remade = step.attr("is_remade").cast<bool>();
    source = link.attr("source").cast<int>();
    residual = link.attr("residual").cast<std::optional<int>>();
    relu = link.attr("relu").cast<bool>();
    pool = pool_named(link.attr("pool").cast<std::string>());
    eps = step.attr("eps").cast<float>();
    momentum = step.attr("momentum").cast<float>();
    forward_choice = choices.attr("forward");
    filter_gradient_choice = choices.attr("filter_gradient");
    input_gradient_choice = choices.attr("input_gradient");
    std::tie(mean_at, variance_at, grad_weight_at, grad_bias_at) =
        step.attr("places").cast<std::tuple<int64_t, int64_t, int64_t, int64_t>>();
    require(!is_on_tensor_cores || shape.pixels() <= INT32_MAX / 2, "x", "has too many pixels");
  }

  bool is_torchs() const { return !is_first_layer && !is_on_tensor_cores; }

  // From x to y on the tensor cores, or if `mirrored`, from y's gradient to x's.
  TensorCoreConv on_tensor_cores(const Dense& from, bool mirrored = false) const {
    TensorCoreConv conv{shape, x.shape[1], y.dtype, from.data};
    if (mirrored) std::swap(conv.shape.channels, conv.in_channels);
    return conv;
  }
};

struct Chain {
  std::vector<Step> steps;
  Layout moments, patch_moments, norm_gradients;
  size_t forward_workspace = 0, backward_workspace = 0;  // the bytes that its kernels have wanted

  Chain(const std::vector<py::object>& given, const py::object& moments, const py::object& patch_moments,
        const py::object& norm_gradients)
      : steps(given.begin(), given.end()),
        moments(moments),
        patch_moments(patch_moments),
        norm_gradients(norm_gradients) {}
};

// What a step keeps for the backward pass. A first layer keeps its patches' moments in the place of y.
struct Saved {
  py::object x = py::none(), filters = py::none(), y = py::none(), weight = py::none(), bias = py::none(),
             out = py::none();

  std::array<py::object*, 6> fields() { return {&x, &filters, &y, &weight, &bias, &out}; }
};

// A step's batch norm, with the tensors that it points into.
struct Norm {
  Dense weight, bias;
  Normalisation values;

  Norm(const Pass& pass, const Step& step, const Saved& saved, const Dense& moments)
      : weight(pass.take("weight", saved.weight, step.vector)),
        bias(pass.take("bias", saved.bias, step.vector)),
        values{moments.floats() + step.mean_at, moments.floats() + step.variance_at, weight.floats(),
               bias.floats(), step.eps} {}
};

// A chain's first layer, with the tensors that it points into.
struct First {
  const Step& step;
  Dense x, filters, patches;
  Norm norm;
  FirstLayer op;

  First(const Pass& pass, const Chain& chain, const Saved& saved, const Dense& moments)
      : step(chain.steps[0]),
        x(pass.take("x", saved.x, step.x)),
        filters(pass.take("filters", saved.filters, step.filters)),
        patches(pass.take("moments", saved.y, chain.patch_moments)),
        norm(pass, step, saved, moments) {
    const FirstConvolution conv{step.shape, static_cast<int>(step.x.shape[1]),
                                static_cast<int>(step.filters.shape[2]), x.floats(), filters.floats()};
    op = {conv, {static_cast<double*>(patches.data), conv.taps()}, norm.values, step.pool, step.out.dtype};
  }

  py::object output(Pass& pass) const {
    const Dense out = pass.make(step.out);
    pass.launch("first_layer_forward", [&](const Queue& on) { first_layer_forward(op, out.data, on); });
    return out.tensor;
  }
};

// y = conv(x), and its statistics.
Dense convolve(Pass& pass, const Step& step, const Saved& saved, const Statistics& statistics,
               const py::frozenset& not_ours) {
  static const py::handle method = interned("forward");
  const Dense x = pass.take("x", saved.x, step.x, kTensorCoreAlignment);
  if (step.is_torchs() || not_ours.contains(step.forward_choice)) {
    const Dense y = pass.take("y", step.convolution.attr(method)(x.tensor, saved.filters), step.y);
    if (!y.tensor.is_none()) {
      pass.launch("bn_statistics",
                  [&](const Queue& on) { bn_statistics(step.shape, step.y.dtype, y.data, statistics, on); });
      return y;
    }
  }
  const Dense filters = pass.take("filters", saved.filters, step.filters), y = pass.make(step.y);
  pass.launch("conv_tensor_core", [&](const Queue& on) {
    conv_tensor_core(step.on_tensor_cores(x), {filters.floats(), false}, y.data, &statistics, on);
  });
  return y;
}

// The output, and what the backward pass needs. `tensors` are every step's filters, then every step's weight,
// and likewise bias, running mean, running variance and count of batches.
py::tuple forward(const py::tuple& queue, Chain& chain, const py::object& x, const py::object& residual,
                  const py::list& tensors, const py::frozenset& not_ours) {
  const size_t count = chain.steps.size();
  require(tensors.size() == 6 * count, "tensors", "must be six for each step");
  Pass pass(queue, x, chain.forward_workspace);
  const Dense moments = pass.make(chain.moments);
  std::vector<Saved> saved(count);
  std::vector<int> readers(kFirstOutput + count);
  FilterCasts casts(pass);
  for (size_t i = 0; i < count; ++i) {
    const Step& step = chain.steps[i];
    saved[i].filters = tensors[i];
    saved[i].weight = tensors[count + i];
    saved[i].bias = tensors[2 * count + i];
    if (step.is_torchs())
      saved[i].filters = casts.add("filters", tensors[i], step.filters, step.rounded_filters);
    ++readers[step.source];
    if (step.residual) ++readers[*step.residual];
  }
  casts.launch();

  std::vector<py::object> maps{x, residual};
  const auto read = [&](int map) { return --readers[map] ? maps[map] : std::move(maps[map]); };
  for (size_t i = 0; i < count; ++i) {
    const Step& step = chain.steps[i];
    const auto buffer = [&](int kind) { return TensorView::of(tensors[kind * count + i]).data(); };
    const Statistics statistics{moments.floats() + step.mean_at,  moments.floats() + step.variance_at,
                                static_cast<float*>(buffer(3)),   static_cast<float*>(buffer(4)),
                                static_cast<int64_t*>(buffer(5)), step.momentum};
    Saved& own = saved[i];
    own.x = read(step.source);
    if (step.is_first_layer) {
      own.y = pass.make(chain.patch_moments).tensor;
      const First first(pass, chain, own, moments);
      pass.launch("first_layer_statistics", [&](const Queue& on) {
        first_layer_statistics(first.op.conv, static_cast<double*>(first.patches.data), statistics, on);
      });
      maps.push_back(first.output(pass));
      continue;
    }
    const Dense y = convolve(pass, step, own, statistics, not_ours);
    own.y = y.tensor;
    if (step.is_remade) own.x = py::none();
    const Norm norm(pass, step, own, moments);
    const BnReluPool op{step.shape, step.y.dtype, y.data, norm.values, step.relu, step.pool};
    const Dense added = step.residual ? pass.take("residual", read(*step.residual), step.y) : Dense{};
    const Dense out = pass.make(step.out);
    pass.launch("bn_relu_pool_forward",
                [&](const Queue& on) { bn_relu_pool_forward(op, added.data, out.data, on); });
    if (step.residual) own.out = out.tensor;
    maps.push_back(out.tensor);
  }

  py::list kept;
  for (Saved& own : saved) {
    for (const py::object* field : own.fields()) kept.append(*field);
  }
  kept.append(moments.tensor);
  return py::make_tuple(maps.back(), kept);
}

// Goes through the steps from the last, and frees each map as soon as it has been used.
class Backward {
 public:
  Backward(const py::tuple& queue, Chain& chain, const py::list& kept, const py::object& gradient,
           const py::frozenset& not_ours)
      : chain_(chain),
        not_ours_(not_ours),
        pass_(queue, gradient, chain.backward_workspace),
        casts_(pass_),
        saved_(chain.steps.size()),
        of_maps_(kFirstOutput + chain.steps.size(), py::none()) {
    size_t next = 0;
    for (Saved& own : saved_) {
      for (py::object* field : own.fields()) *field = kept[next++];
    }
    moments_ = pass_.take("moments", kept[next], chain.moments);
    of_norms_ = pass_.make(chain.norm_gradients);
    of_maps_.back() = gradient;
  }

  py::tuple run(bool wants_input) {
    py::list of_filters(saved_.size());
    for (size_t i = saved_.size(); i-- > 0;) {
      const Step& step = chain_.steps[i];
      const bool wants_x = wants_input || step.source != kInput;
      if (step.is_first_layer) {
        of_filters[i] = through_first_layer(step, wants_x);
        continue;
      }
      Saved own = std::move(saved_[i]);
      const Dense grad_y = through_norm(step, own, std::move(of_maps_[kFirstOutput + i]));
      own.y = own.out = py::none();
      if (step.is_remade) own.x = First(pass_, chain_, saved_[0], moments_).output(pass_);
      of_filters[i] = step.is_torchs() ? through_torch(step, own, grad_y, wants_x)
                                       : through_tensor_cores(step, own, grad_y, wants_x);
    }
    casts_.launch();
    return py::make_tuple(wants_input ? of_maps_[kInput] : py::none(), of_maps_[kResidual], of_filters,
                          of_norms_.tensor);
  }

 private:
  void accumulate(int map, const py::object& gradient) {
    of_maps_[map] = of_maps_[map].is_none() ? gradient : of_maps_[map].attr("add_")(gradient);
  }

  // Returns y's gradient.
  Dense through_norm(const Step& step, const Saved& own, py::object gradient) {
    require(!gradient.is_none(), "a step's output", "is read by no other step");
    const Norm norm(pass_, step, own, moments_);
    const Dense y = pass_.take("y", own.y, step.y), out = pass_.take("out", own.out, step.out);
    const Dense grad_out = pass_.take("grad_out", gradient, step.out), grad_y = pass_.make(step.y);
    const Dense grad_residual = step.residual ? pass_.make(step.y) : Dense{};
    const BnReluPool op{step.shape, step.y.dtype, y.data, norm.values, step.relu, step.pool};
    const BnReluPoolGradients gradients{grad_out.data,
                                        out.data,
                                        true,
                                        grad_y.data,
                                        grad_residual.data,
                                        of_norms_.floats() + step.grad_weight_at,
                                        of_norms_.floats() + step.grad_bias_at};
    pass_.launch("bn_relu_pool_backward", [&](const Queue& on) { bn_relu_pool_backward(op, gradients, on); });
    if (step.residual) accumulate(*step.residual, grad_residual.tensor);
    return grad_y;
  }

  // This and the next two add x's gradient to its map's, and return that of the filters.
  py::object through_first_layer(const Step& step, bool wants_x) {
    const First first(pass_, chain_, saved_[0], moments_);
    const Dense grad_out = pass_.take("grad_out", of_maps_[kFirstOutput], step.out);
    const Dense grad_filters = pass_.make(step.filters), grad_x = wants_x ? pass_.make(step.x) : Dense{};
    const FirstLayerGradients gradients{grad_out.data, grad_filters.floats(),
                                        of_norms_.floats() + step.grad_weight_at,
                                        of_norms_.floats() + step.grad_bias_at, grad_x.floats()};
    pass_.launch("first_layer_backward",
                 [&](const Queue& on) { first_layer_backward(first.op, gradients, on); });
    if (wants_x) accumulate(step.source, grad_x.tensor);
    return grad_filters.tensor;
  }

  py::object through_torch(const Step& step, const Saved& own, const Dense& grad_y, bool wants_x) {
    static const py::handle method = interned("backward");
    const Dense x = pass_.take("x", own.x, step.x),
                onto = pass_.take("grad_x", of_maps_[step.source], step.x);
    const Dense filters = pass_.take("filters", own.filters, step.rounded_filters);
    const py::tuple found =
        step.convolution.attr(method)(x.tensor, filters.tensor, grad_y.tensor, wants_x, onto.tensor);
    of_maps_[step.source] = found[0];
    return casts_.add("grad_filters", found[1], step.rounded_filters, step.filters);
  }

  py::object through_tensor_cores(const Step& step, Saved& own, const Dense& grad_y, bool wants_x) {
    const py::object grad_filters = filter_gradient(step, std::move(own.x), grad_y);
    if (wants_x) accumulate(step.source, input_gradient(step, own.filters, grad_y));
    return grad_filters;
  }

  py::object filter_gradient(const Step& step, py::object source, const Dense& grad_y) {
    const Dense x = pass_.take("x", source, step.x, kTensorCoreAlignment);
    if (not_ours_.contains(step.filter_gradient_choice)) {
      return step.convolution.attr("filter_gradient")(x.tensor, grad_y.tensor);
    }
    const Dense gradient = pass_.make(step.filters);
    pass_.launch("conv_filter_gradient", [&](const Queue& on) {
      conv_filter_gradient(step.on_tensor_cores(x), grad_y.data, gradient.floats(), on);
    });
    return gradient.tensor;
  }

  py::object input_gradient(const Step& step, py::handle given, const Dense& grad_y) {
    const Dense filters = pass_.take("filters", given, step.filters);
    if (not_ours_.contains(step.input_gradient_choice)) {
      return step.convolution.attr("input_gradient")(filters.tensor, grad_y.tensor);
    }
    const Dense gradient = pass_.make(step.x);
    pass_.launch("conv_tensor_core", [&](const Queue& on) {
      conv_tensor_core(step.on_tensor_cores(grad_y, true), {filters.floats(), true}, gradient.data, nullptr,
                       on);
    });
    return gradient.tensor;
  }

  const Chain& chain_;
  const py::frozenset& not_ours_;
  Pass pass_;
  FilterCasts casts_;
  std::vector<Saved> saved_;
  std::vector<py::object> of_maps_;
  Dense moments_, of_norms_;
};

// The gradients of the input, of the residual, of the filters, and in one tensor of the weights and biases.
// `let_go` is called once `kept` has been read, so that the caller holds no map that could be freed.
py::tuple backward(const py::tuple& queue, Chain& chain, const py::list& kept, const py::function& let_go,
                   const py::object& gradient, bool wants_input, const py::frozenset& not_ours) {
  Backward pass(queue, chain, kept, gradient, not_ours);
  let_go();
  return pass.run(wants_input);
}

const Binding binding([](py::module_& module) {
  py::class_<Chain>(module, "Chain", py::module_local())
      .def(
          py::init<const std::vector<py::object>&, const py::object&, const py::object&, const py::object&>())
      .def_readonly("forward_workspace", &Chain::forward_workspace)
      .def_readonly("backward_workspace", &Chain::backward_workspace);
  module.def("chain_forward", forward);
  module.def("chain_backward", backward);
});

}  // namespace
}  // namespace dcf
