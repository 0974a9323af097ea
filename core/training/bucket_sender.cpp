#include "core/training/bucket_sender.h"

namespace hvd::core {

BucketAllreduce BucketSender::start(Indices parameters, std::string name, Mode mode,
                                    std::vector<Term> terms) {
  std::unique_ptr<Loan> loan = gradients_.lend(parameters, mode == Mode::kDuringPass);
  std::vector<std::string> labels;
  if (context_.runtime.has_timeline()) {
    for (const size_t parameter : parameters) labels.push_back(names_[parameter]);
  }
  Residuals::List residuals;
  if (!residuals_.empty()) {
    for (const size_t parameter : parameters) residuals.push_back(residuals_[parameter]);
  }
  const Schedule schedule = mode == Mode::kDuringPass ? Schedule::kOnSpareCore : Schedule::kOnWait;
  Handle operation = context_.runtime.submit({.inputs = loan->tensors(),
                                              .name = std::move(name),
                                              .set = context_.set,
                                              .op = options_.op,
                                              .prescale = 1.0 / options_.predivide,
                                              .postscale = options_.predivide,
                                              .fusable = false,
                                              .detached = mode == Mode::kPlaceholder,
                                              .mixes_devices = true,
                                              .compression = options_.compression,
                                              .terms = std::move(terms),
                                              .residuals = std::move(residuals),
                                              .labels = std::move(labels)},
                                             schedule);
  return {std::move(operation), mode == Mode::kPlaceholder ? nullptr : std::move(loan)};
}

void BucketSender::wait(BucketAllreduce& allreduce) {
  if (allreduce.state() == BucketAllreduce::State::kIdle) return;
  wait_for(context_, *allreduce.operation);
  if (allreduce.loan) allreduce.loan->settle();
  streams_.release(*allreduce.operation);
  allreduce = {};
}

void BucketSender::abandon(BucketAllreduce& allreduce) {
  if (allreduce.state() == BucketAllreduce::State::kIdle) return;
  detach_from(context_, *allreduce.operation);
  streams_.release(*allreduce.operation);
  allreduce.loan.reset();
}

void BucketSender::end_round() {
  bool has_overflowed = false;
  for (const auto& residual : residuals_) has_overflowed = residual->take_overflow() || has_overflowed;
  if (!has_overflowed) return;
  for (const auto& residual : residuals_) residual->clear();
}

}  // namespace hvd::core
