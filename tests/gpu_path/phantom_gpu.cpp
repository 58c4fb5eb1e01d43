// Autograd asks the device of every tensor for its streams, and aborts where there is no such
// device. Loaded before torch, this answers for one GPU that has one stream and does nothing.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

const c10::Device kGpu(c10::DeviceType::CUDA, 0);
const c10::Stream kStream(c10::Stream::DEFAULT, kGpu);

class OneStream final : public c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  c10::Device exchangeDevice(c10::Device) const override { return kGpu; }
  c10::Device getDevice() const override { return kGpu; }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return kStream; }
  c10::Stream getDefaultStream(c10::Device) const override { return kStream; }
  c10::Stream getStream(c10::Device) const noexcept override { return kStream; }
  bool queryEvent(void*) const override { return true; }
  void block(void*, const c10::Stream&) const override {}
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
};

const c10::impl::DeviceGuardImplRegistrar kRegistered(c10::DeviceType::CUDA, new OneStream);

}  // namespace

namespace at {

// torch looks this class up by its name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  bool isBuilt() const override { return true; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
