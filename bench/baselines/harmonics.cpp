// Binds gsplat's spherical harmonics, so that they build without the rest of it.
#include <torch/extension.h>

#include "Common.h"
#include "Ops.h"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
    module.def("spherical_harmonics_fwd", &gsplat::spherical_harmonics_fwd);
    module.def("spherical_harmonics_bwd", &gsplat::spherical_harmonics_bwd);
}
