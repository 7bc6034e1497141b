#include "streams.h"

Handles<CUstream, Stream> streams{"stream"};
Handles<CUgraph, Graph> graphs{"graph"};
thread_local CUstreamCaptureMode thread_capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static auto &known_streams = *new std::vector<std::shared_ptr<Stream>>;
static auto &legacy_streams = *new std::map<CUcontext, std::shared_ptr<Stream>>;

size_t Graph::add(Work work, std::set<size_t> dependencies) {
  nodes.push_back({CUgraphNode(unused_handle()), std::move(work), std::move(dependencies)});
  return nodes.size() - 1;
}

bool Milestone::is_reached() const { return !stream || stream->done >= count; }

void Milestone::run_until_reached() const {
  while (!is_reached()) {
    for (auto &awaited : stream->queue.front().awaited) awaited.run_until_reached();
    Work work = std::move(stream->queue.front().work);
    stream->queue.pop_front(), ++stream->done;
    try {
      work.run();
    } catch (const Fault &fault) {
      defer_fault(fault);
    }
  }
}

void Milestone::poll() const {
  if (!is_reached() && stream->polled < count) {
    stream->polled = count;
    fail(CUDA_ERROR_NOT_READY, "the work is not done");
  }
  run_until_reached();
  raise_deferred_fault();
}

void Stream::submit(Work work, std::vector<Milestone> awaited) {
  if (capture) {
    if (capture->is_invalidated)
      fail(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier call broke the capture");
    captured_tail = {capture->graph.add(std::move(work), captured_tail)};
    return;
  }
  // The legacy stream and the blocking ones wait for each other.
  for (auto &other : known_streams) {
    if (other->context != context || other->is_legacy == is_legacy) continue;
    if (!is_blocking || !other->is_blocking) continue;
    if (other->capture)
      break_capture(*other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                    "the legacy stream would wait for a blocking stream that is being captured");
    if (!other->queue.empty()) awaited.push_back(other->end());
  }
  queue.push_back({std::move(work), std::move(awaited)});
}

void Stream::synchronise() {
  forbid_if_capturing(*this);
  count("synchronisations");
  if (is_legacy) submit({});
  end().run_until_reached();
  raise_deferred_fault();
}

std::shared_ptr<Stream> make_stream(CUcontext context, bool is_blocking) {
  std::erase_if(known_streams,
                [](auto &old) { return old.use_count() == 1 && old->queue.empty(); });
  auto stream = known_streams.emplace_back(std::make_shared<Stream>());
  stream->context = context, stream->is_blocking = is_blocking;
  return stream;
}

std::shared_ptr<Stream> stream_of(CUstream handle) {
  if (handle && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
    auto stream = streams.at(handle);
    check_context(stream->context);
    return stream;
  }
  thread_local std::map<CUcontext, CUstream> own_streams;
  CUcontext context = current_context();
  if (handle == CU_STREAM_PER_THREAD) {
    CUstream &own = own_streams[context];
    return streams.at(own ? own : own = streams.add(make_stream(context, true)));
  }
  auto &legacy = legacy_streams[context];
  if (!legacy) (legacy = make_stream(context, true))->is_legacy = true;
  return legacy;
}

std::vector<std::shared_ptr<Stream>> all_streams() { return known_streams; }

void finish_streams_of(CUcontext context) {
  // The newest goes first, since work that forgot to wait is most often on the later stream.
  auto all = all_streams();
  for (auto stream = all.rbegin(); stream != all.rend(); ++stream)
    if ((*stream)->context == context) (*stream)->end().run_until_reached();
}

void synchronise_context(CUcontext context) {
  for (auto &stream : known_streams)
    if (stream->context == context) forbid_if_capturing(*stream);
  count("synchronisations");
  finish_streams_of(context);
  raise_deferred_fault();
}

void break_capture(Capture &capture, CUresult code, const char *reason) {
  capture.is_invalidated = true;
  fail(code, "%s", reason);
}

void forbid_if_capturing(Stream &stream) {
  if (stream.capture)
    break_capture(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                  "it is not allowed on a stream that is being captured");
}

void forbid_as_unsafe_in_capture() {
  if (thread_capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (auto &stream : known_streams) {
    Capture *capture = stream->capture.get();
    if (!capture || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    bool binds_all_threads = capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                             thread_capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (binds_all_threads || capture->thread == std::this_thread::get_id())
      break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                    "it is not allowed while a stream is being captured");
  }
}
