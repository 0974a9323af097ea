// Trains a small convolutional network on handwritten digits.
//
//     hvdrun -np 4 ./digits [digits.csv]
//
// The lines marked "hvd" are all that differs from a single-process program.

#include <hvdcpp/torch.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int kEpochs = 15;
constexpr int64_t kGlobalBatch = 64;
constexpr int64_t kPixels = 64;

struct Digits {
  torch::Tensor images;
  torch::Tensor labels;

  Digits pick(const torch::Tensor& rows) const { return {images.index({rows}), labels.index({rows})}; }
};

Digits read_digits(const std::string& path) {
  std::ifstream file(path);
  std::vector<int64_t> numbers;
  for (int64_t number = 0; file >> number; file.ignore()) numbers.push_back(number);
  if (!file.eof() || numbers.empty() || numbers.size() % (kPixels + 1) != 0) {
    throw std::runtime_error("cannot read " + path + ". Pass the path of examples/cpp/digits.csv.");
  }
  const torch::Tensor table = torch::tensor(numbers).view({-1, kPixels + 1});
  return {table.narrow(1, 0, kPixels).div(16).view({-1, 1, 8, 8}), table.select(1, kPixels)};
}

struct Network : torch::nn::Module {
  torch::nn::Conv2d first =
      register_module("first", torch::nn::Conv2d(torch::nn::Conv2dOptions(1, 16, 3).padding(1)));
  torch::nn::Conv2d second =
      register_module("second", torch::nn::Conv2d(torch::nn::Conv2dOptions(16, 32, 3).padding(1)));
  torch::nn::Linear last = register_module("last", torch::nn::Linear(32 * 4 * 4, 10));

  torch::Tensor forward(const torch::Tensor& images) {
    return last(torch::max_pool2d(second(first(images).relu()).relu(), 2).flatten(1));
  }
};

}  // namespace

int main(int argc, char** argv) try {
  hvd::Runtime runtime;  // hvd

  torch::manual_seed(0);  // All ranks shuffle alike, and then take different rows.
  const Digits all = read_digits(argc > 1 ? argv[1] : DIGITS_CSV);
  const torch::Tensor is_test = torch::arange(all.labels.size(0)) % 5 == 0;
  const Digits train = all.pick(~is_test);
  const Digits test = all.pick(is_test);

  Network model;
  hvd::broadcast_parameters(runtime, model, 0);                                                  // hvd
  hvd::DistributedOptimizer optimizer(runtime, torch::optim::AdamW(model.parameters(), 0.005));  // hvd

  const int64_t share = std::max<int64_t>(1, kGlobalBatch / runtime.size());  // hvd
  const int64_t steps = train.labels.size(0) / (share * runtime.size());      // hvd
  for (int epoch = 1; epoch <= kEpochs; ++epoch) {
    const torch::Tensor order = torch::randperm(train.labels.size(0));
    torch::Tensor total_loss = torch::zeros({});
    for (int64_t step = 0; step < steps; ++step) {
      const Digits batch =
          train.pick(order.narrow(0, (step * runtime.size() + runtime.rank()) * share, share));  // hvd
      optimizer.zero_grad();
      const torch::Tensor loss = torch::cross_entropy_loss(model.forward(batch.images), batch.labels);
      loss.backward();
      optimizer.step();
      total_loss += loss.detach();
    }
    const auto mean_loss = hvd::allreduce(runtime, total_loss / steps).item<double>();  // hvd
    if (runtime.rank() == 0) std::printf("epoch %2d/%d  loss %.4f\n", epoch, kEpochs, mean_loss);
  }

  const torch::NoGradGuard no_grad;
  const torch::Tensor hits = model.forward(test.images).argmax(1) == test.labels;
  const double accuracy = 100 * hits.to(torch::kDouble).mean().item<double>();
  if (runtime.rank() == 0) std::printf("test accuracy %.1f%% on %d ranks\n", accuracy, runtime.size());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
