#include "aclnn/acl_device.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <sstream>
#include <stdexcept>

#include "acl/acl.h"
#include "aclnn/acl_meta.h"

namespace moe_ascend {
namespace {

void check_status(int status, const std::string& call) {
  if (status == ACL_SUCCESS) return;
  const char* detail = aclGetRecentErrMsg();
  throw std::runtime_error(call + " failed with status " + std::to_string(status) +
                           (detail == nullptr ? "" : std::string(": ") + detail));
}

// ACL is never finalised: another library in the process may be using it.
void start_acl() {
  static const aclError status = aclInit(nullptr);
  if (status != ACL_ERROR_REPEAT_INITIALIZE) check_status(status, "aclInit");
}

// Makes a context current, if one is given, and puts the thread's own back afterwards.
class ContextScope {
 public:
  explicit ContextScope(aclrtContext context) noexcept {
    if (aclrtGetCurrentContext(&previous_) != ACL_SUCCESS) previous_ = nullptr;
    if (context != nullptr) aclrtSetCurrentContext(context);  // a failure shows in the next call
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    if (previous_ != nullptr) aclrtSetCurrentContext(previous_);
  }

 private:
  aclrtContext previous_ = nullptr;
};

// Every custom operator package names its library libcust_opapi.so, so ours is found by a symbol.
void* open_package() {
  const std::string library = "libcust_opapi.so";
  std::vector<std::string> candidates;
  const char* custom = std::getenv("ASCEND_CUSTOM_OPP_PATH");
  std::istringstream folders(custom == nullptr ? "" : custom);
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (!folder.empty()) candidates.push_back(folder.append("/op_api/lib/").append(library));
  }
  if (const char* opp = std::getenv("ASCEND_OPP_PATH")) {
    candidates.push_back(std::string(opp) + "/vendors/moemesh/op_api/lib/" + library);
  }
  candidates.push_back(library);

  std::string reasons;
  for (const std::string& path : candidates) {
    void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle != nullptr && dlsym(handle, "aclnnMoeExpertFfn") != nullptr) return handle;
    if (const char* reason = dlerror()) reasons.append("\n  ").append(reason);
    if (handle != nullptr) dlclose(handle);
  }
  throw std::runtime_error(
      "the moemesh operator package is not installed; build it with ascend/build.sh and run "
      "ascend/build_out/custom_opp_*.run" +
      reasons);
}

template <typename Function>
Function* package_function(const std::string& name) {
  static void* const package = open_package();
  void* address = dlsym(package, name.c_str());
  if (address == nullptr) throw std::runtime_error("the operator package lacks " + name);
  return reinterpret_cast<Function*>(address);
}

aclDataType acl_type(Type type) {
  constexpr aclDataType kTypes[] = {ACL_FLOAT16, ACL_BF16,   ACL_FLOAT,
                                    ACL_INT32,   ACL_UINT32, ACL_UINT8};
  return kTypes[static_cast<size_t>(type)];
}

// aclDataType and the graph engine's DataType number these types alike.
int64_t dtype_attribute(const Array& array) { return acl_type(array.type); }

using TensorHandle = std::unique_ptr<const aclTensor, decltype(&aclDestroyTensor)>;

TensorHandle handle_of(const Array& array) {
  const Shape& dims = array.shape;
  Shape strides(dims.size(), 1);
  for (size_t i = dims.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * dims[i - 1];
  const aclTensor* tensor =
      aclCreateTensor(dims.data(), dims.size(), acl_type(array.type), strides.data(), 0,
                      ACL_FORMAT_ND, dims.data(), dims.size(), array.data);
  if (tensor == nullptr) throw std::runtime_error("aclCreateTensor failed");
  return {tensor, aclDestroyTensor};
}

}  // namespace

int AclDevice::count() {
  start_acl();
  uint32_t cards = 0;
  check_status(aclrtGetDeviceCount(&cards), "aclrtGetDeviceCount");
  return static_cast<int>(cards);
}

AclDevice::AclDevice(int index) : index_(index) {
  const int cards = count();
  if (index < 0 || index >= cards) {
    throw std::invalid_argument("there is no Ascend card " + std::to_string(index) +
                                "; this process sees " + std::to_string(cards));
  }
  const ContextScope scope(nullptr);
  check_status(aclrtSetDevice(index), "aclrtSetDevice");
  check_status(aclrtGetCurrentContext(&context_), "aclrtGetCurrentContext");
  check_status(aclrtCreateStream(&stream_), "aclrtCreateStream");
}

AclDevice::~AclDevice() {
  {
    const ContextScope scope(context_);
    aclrtSynchronizeDevice();
    for (const auto& entry : workspaces_) release(entry.second.data);
    aclrtDestroyStream(stream_);
  }
  aclrtResetDevice(index_);
}

std::string AclDevice::soc_name() const {
  const ContextScope scope(context_);
  const char* name = aclrtGetSocName();
  return name == nullptr ? "an unknown SoC" : name;
}

void* AclDevice::allocate(size_t bytes) {
  const ContextScope scope(context_);
  void* data = nullptr;
  check_status(aclrtMalloc(&data, std::max<size_t>(bytes, 1), ACL_MEM_MALLOC_HUGE_FIRST),
               "aclrtMalloc of " + std::to_string(bytes) + " bytes");
  return data;
}

void AclDevice::release(void* data) noexcept {
  const ContextScope scope(context_);
  if (data != nullptr) aclrtFree(data);
}

void AclDevice::upload(void* target, const void* source, size_t bytes, Stream stream) {
  if (bytes == 0) return;
  synchronize(stream);
  const ContextScope scope(context_);
  check_status(aclrtMemcpy(target, bytes, source, bytes, ACL_MEMCPY_HOST_TO_DEVICE), "aclrtMemcpy");
}

void AclDevice::download(void* target, const void* source, size_t bytes, Stream stream) {
  if (bytes == 0) return;
  synchronize(stream);
  const ContextScope scope(context_);
  check_status(aclrtMemcpy(target, bytes, source, bytes, ACL_MEMCPY_DEVICE_TO_HOST), "aclrtMemcpy");
}

void AclDevice::synchronize(Stream stream) {
  const ContextScope scope(context_);
  check_status(aclrtSynchronizeStream(resolve(stream)), "aclrtSynchronizeStream");
}

void* AclDevice::workspace_on(Stream stream, size_t bytes) {
  Workspace& workspace = workspaces_[stream];
  if (workspace.bytes < bytes) {
    synchronize(stream);
    release(workspace.data);
    workspace = {};
    workspace = {allocate(bytes), bytes};
  }
  return workspace.data;
}

// The generated functions take the inputs, the attributes and the outputs, each in the order of
// the operator's definition, with attributes as int64_t, bool and double.
template <typename... Arguments>
void AclDevice::launch(const std::string& op, Stream stream, Arguments... arguments) {
  const std::string prepare_name = op + "GetWorkspaceSize";
  auto* prepare =
      package_function<aclnnStatus(Arguments..., uint64_t*, aclOpExecutor**)>(prepare_name);
  auto* execute = package_function<aclnnStatus(void*, uint64_t, aclOpExecutor*, aclrtStream)>(op);
  const ContextScope scope(context_);
  const std::lock_guard<std::mutex> lock(launch_mutex_);
  uint64_t bytes = 0;
  aclOpExecutor* executor = nullptr;
  check_status(prepare(arguments..., &bytes, &executor), prepare_name);
  check_status(execute(workspace_on(resolve(stream), bytes), bytes, executor, resolve(stream)), op);
}

void AclDevice::route(const RoutingCall& c, Stream stream) {
  const RoutingOptions& o = c.options;
  launch("aclnnMoeRoutingTopK", stream, handle_of(c.x).get(), handle_of(c.w_gate).get(), o.top_k,
         static_cast<int64_t>(o.score), o.renormalize, double{o.scale}, double{o.epsilon},
         o.transpose_gate, dtype_attribute(c.weights), handle_of(c.expert_ids).get(),
         handle_of(c.weights).get());
}

void AclDevice::expert_ffn(const FfnCall& c, Stream stream) {
  launch("aclnnMoeExpertFfn", stream, handle_of(c.x).get(), handle_of(c.expert_ids).get(),
         handle_of(c.weights).get(), handle_of(c.expert_weights).get(), c.weight_input,
         dtype_attribute(c.expert_out), handle_of(c.expert_out).get());
}

void AclDevice::combine(const CombineCall& c, Stream stream) {
  launch("aclnnMoeCombine", stream, handle_of(c.expert_out).get(), handle_of(c.expert_ids).get(),
         handle_of(c.weights).get(), dtype_attribute(c.y), handle_of(c.y).get());
}

float AclDevice::milliseconds_of(const std::function<void()>& enqueue) {
  const ContextScope scope(context_);
  const auto mark = [this] {
    aclrtEvent raw = nullptr;
    check_status(aclrtCreateEvent(&raw), "aclrtCreateEvent");
    std::unique_ptr<void, decltype(&aclrtDestroyEvent)> event(raw, aclrtDestroyEvent);
    check_status(aclrtRecordEvent(raw, stream_), "aclrtRecordEvent");
    return event;
  };
  const auto start = mark();
  enqueue();
  const auto end = mark();
  synchronize(nullptr);
  float milliseconds = 0;
  check_status(aclrtEventElapsedTime(&milliseconds, start.get(), end.get()),
               "aclrtEventElapsedTime");
  return milliseconds;
}

}  // namespace moe_ascend
