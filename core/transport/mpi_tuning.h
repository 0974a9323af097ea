#pragma once

#include <filesystem>

#include "core/options.h"
#include "ops/mpi/pipeline.h"

namespace hvd::core {

/// Whether the host has an active port of InfiniBand, RoCE, Omni-Path or EFA, or a Slingshot card.
bool has_rdma(const std::filesystem::path& device_classes = "/sys/class");

/// Every rank of `comm` calls this, and all get the same result. It throws on all if their settings differ.
ops::mpi::Tuning agree_on_tuning(const ops::mpi::Communicator& comm, size_t hosts, const Options& options,
                                 const ops::Waiter& waiter);

}  // namespace hvd::core
