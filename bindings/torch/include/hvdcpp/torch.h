#pragma once

/// hvdcpp for LibTorch 2.4 and later. It is all headers, so it is compiled against the application's own.

#if !__has_include(<ATen/core/Tensor.h>)
#error "<hvdcpp/torch.h> needs LibTorch. Add its folder to CMAKE_PREFIX_PATH, or call find_package(Torch)."
#endif

#include "hvdcpp/hvdcpp.h"
#include "hvdcpp/torch/collectives.h"
#include "hvdcpp/torch/optimizer.h"
#include "hvdcpp/torch/outputs.h"
#include "hvdcpp/torch/point_to_point.h"
#include "hvdcpp/torch/state.h"
