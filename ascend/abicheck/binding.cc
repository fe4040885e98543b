// Compiles only if the binding's prototypes and constants are CANN's. Run `make check-cann-abi`.
#include "vendor.h"

#define BELAY_VENDOR_HEADERS
#include "../internal/cann/abi.h"

#define FUNCTION(result, name, parameters) SAME_FUNCTION(name, result parameters)
CANN_FUNCTIONS(FUNCTION)
CANN_OPTIONAL_FUNCTIONS(FUNCTION)
HCCL_FUNCTIONS(FUNCTION)
CANN_CONSTANTS(SAME_VALUE)

// Without these headers, the binding declares each of these as int32_t.
template <class... T> constexpr bool four_bytes = ((sizeof(T) == 4) && ...);
static_assert(four_bytes<aclError, aclnnStatus, aclDataType, aclFormat, aclrtMemAttr, aclrtMemMallocPolicy,
                         aclrtMemcpyKind, aclmdlRICaptureMode, HcclResult, HcclDataType, HcclReduceOp>);
static_assert(sizeof(HcclRootInfo) == HCCL_ROOT_INFO_BYTES);
static_assert(std::is_same_v<void(aclrtContext, HcclComm), void(void *, void *)>);
static_assert(std::is_same_v<void(aclrtStream, aclrtEvent, aclrtTaskGrp, aclmdlRI), void(void *, void *, void *, void *)>);
