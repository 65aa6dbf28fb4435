#include "aclnn/acl_device.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <sstream>
#include <stdexcept>

#include "acl/acl.h"
#include "aclnn/handles.h"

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
void* find_in_packages(const std::string& symbol) {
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
    if (void* address = handle == nullptr ? nullptr : dlsym(handle, symbol.c_str())) return address;
    if (const char* reason = dlerror()) reasons.append("\n  ").append(reason);
    if (handle != nullptr) dlclose(handle);
    // Another install of ours must not stand in for the one that comes first.
    if (path.find("/vendors/moemesh/") != std::string::npos && access(path.c_str(), F_OK) == 0) {
      break;
    }
  }
  throw std::runtime_error(
      "the moemesh operator package is missing or too old; build it with ascend/build.sh and run "
      "ascend/build_out/custom_opp_*.run" +
      reasons);
}

template <typename Function>
Function* package_function(const std::string& name) {
  static std::mutex mutex;
  static auto& found = *new std::map<std::string, void*>();  // outlives calls made during exit
  const std::lock_guard<std::mutex> lock(mutex);
  void*& address = found[name];
  if (address == nullptr) address = find_in_packages(name);
  return reinterpret_cast<Function*>(address);
}

// What aclnn takes for each kind of argument, from get().
template <typename Number>
struct Plain {
  Number value;
  Number get() const { return value; }
};

template <typename Number>
Plain<Number> handle_of(Number value) {
  return {value};
}

auto handle_of(const Array& array) { return tensor_handle(array); }

std::unique_ptr<const aclIntArray, decltype(&aclDestroyIntArray)> handle_of(const Shape& values) {
  const aclIntArray* list = aclCreateIntArray(values.data(), values.size());
  if (list == nullptr) throw std::runtime_error("aclCreateIntArray failed");
  return {list, aclDestroyIntArray};
}

// A launch frees its executor. One that is never launched can be destroyed only as a repeatable
// one.
void discard(aclOpExecutor* executor) {
  if (aclSetAclOpExecutorRepeatable(executor) == ACL_SUCCESS) aclDestroyAclOpExecutor(executor);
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

void* AclDevice::context_of(Stream stream) const {
  aclrtContext current = nullptr;
  int32_t card = -1;
  const bool is_callers = stream != nullptr && aclrtGetCurrentContext(&current) == ACL_SUCCESS &&
                          aclrtGetDevice(&card) == ACL_SUCCESS && card == index_;
  return is_callers ? current : context_;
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

void AclDevice::copy(void* target, const void* source, size_t bytes, Stream stream) {
  if (bytes == 0) return;
  const ContextScope scope(context_of(stream));
  check_status(
      aclrtMemcpyAsync(target, bytes, source, bytes, ACL_MEMCPY_DEVICE_TO_DEVICE, resolve(stream)),
      "aclrtMemcpyAsync");
}

void AclDevice::synchronize(Stream stream) {
  const ContextScope scope(context_of(stream));
  check_status(aclrtSynchronizeStream(resolve(stream)), "aclrtSynchronizeStream");
}

void* AclDevice::workspace_on(Stream stream, size_t bytes) {
  Workspace& workspace = workspaces_[{context_of(stream), resolve(stream)}];
  if (workspace.bytes < bytes) {
    synchronize(stream);
    release(workspace.data);
    workspace = {};
    workspace = {allocate(bytes), bytes};
  }
  return workspace.data;
}

void AclDevice::launch_aclnn(const std::string& op, const Prepare& prepare, Execute* execute,
                             Stream stream, const LendWorkspace& lend) {
  const ContextScope scope(context_of(stream));
  const std::lock_guard<std::mutex> lock(launch_mutex_);
  uint64_t bytes = 0;
  aclOpExecutor* executor = nullptr;
  check_status(prepare(&bytes, &executor), op + "GetWorkspaceSize");
  std::unique_ptr<aclOpExecutor, decltype(&discard)> unlaunched(executor, discard);
  void* workspace = lend ? lend(bytes) : nullptr;
  if (workspace == nullptr) workspace = workspace_on(stream, bytes);
  check_status(execute(workspace, bytes, unlaunched.release(), resolve(stream)), op);
}

template <typename... Arguments>
void AclDevice::run(const std::string& op, Stream stream, const LendWorkspace& lend,
                    Arguments... arguments) {
  auto* const with_arguments =
      package_function<aclnnStatus(Arguments..., uint64_t*, aclOpExecutor**)>(op +
                                                                              "GetWorkspaceSize");
  const auto prepare = [&](uint64_t* bytes, aclOpExecutor** executor) {
    return with_arguments(arguments..., bytes, executor);
  };
  launch_aclnn(op, prepare, package_function<Execute>(op), stream, lend);
}

void AclDevice::launch(const Call& call, Stream stream, const LendWorkspace& lend) {
  spell_out(call, [&](const char* op, const auto&... arguments) {
    run(std::string("aclnn") + op, stream, lend, handle_of(arguments).get()...);
  });
}

std::function<void()> AclDevice::capture(const std::function<void()>& enqueue) {
  const ContextScope scope(context_);
  check_status(aclmdlRICaptureBegin(stream_, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL),
               "aclmdlRICaptureBegin");
  aclmdlRI raw = nullptr;
  try {
    enqueue();
  } catch (...) {
    if (aclmdlRICaptureEnd(stream_, &raw) == ACL_SUCCESS) aclmdlRIDestroy(raw);
    throw;
  }
  check_status(aclmdlRICaptureEnd(stream_, &raw), "aclmdlRICaptureEnd");
  const std::shared_ptr<void> graph(raw, [this](aclmdlRI done) {
    const ContextScope inner(context_);
    aclrtSynchronizeStream(stream_);
    aclmdlRIDestroy(done);
  });
  return [this, graph] {
    const ContextScope inner(context_);
    check_status(aclmdlRIExecuteAsync(graph.get(), stream_), "aclmdlRIExecuteAsync");
  };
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
