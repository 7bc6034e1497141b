// Streams, events and host functions.
#include <chrono>

#include "hooks.h"
#include "streams.h"

namespace {

using Clock = std::chrono::steady_clock;

struct Event {
  CUcontext context;
  unsigned flags;
  Milestone milestone;
  std::shared_ptr<Clock::time_point> time;
  // These are set if it was last recorded in a capture.
  std::shared_ptr<Capture> capture;
  std::set<size_t> captured_tail;
};
Handles<CUevent, Event> events{"event"};

std::shared_ptr<Event> uncaptured_event(CUevent handle) {
  auto event = events.at(handle);
  if (event->capture)
    break_capture(*event->capture, CUDA_ERROR_CAPTURED_EVENT,
                  "the event was recorded in a capture");
  return event;
}

void wait_in_capture(Stream &stream, const Event &event) {
  if (!event.capture)
    break_capture(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                  "a captured stream cannot wait for work outside its capture");
  if (!event.capture->origin) fail(CUDA_ERROR_CAPTURED_EVENT, "the event's capture has ended");
  if (stream.is_legacy)
    break_capture(*event.capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                  "the legacy stream cannot join a capture");
  if (stream.capture && stream.capture != event.capture)
    break_capture(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_MERGE, "it would merge two captures");
  stream.capture = event.capture;
  stream.captured_tail.insert(event.captured_tail.begin(), event.captured_tail.end());
}

}  // namespace

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  return call(__func__, [&] {
    *stream = streams.add(make_stream(current_context(), !(flags & CU_STREAM_NON_BLOCKING)));
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return call(__func__, [&] { streams.remove(stream); });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  return call(__func__, [&] { *context = stream_of(stream)->context; });
}

CUresult cuStreamGetFlags(CUstream stream, unsigned *flags) {
  return call(__func__,
              [&] { *flags = stream_of(stream)->is_blocking ? 0 : CU_STREAM_NON_BLOCKING; });
}

CUresult cuStreamQuery(CUstream handle) {
  return call(__func__, [&] {
    auto stream = stream_of(handle);
    forbid_if_capturing(*stream), forbid_as_unsafe_in_capture();
    stream->end().poll();
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call(__func__, [&] { forbid_as_unsafe_in_capture(), stream_of(stream)->synchronise(); });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent awaited, unsigned flags) {
  return call(__func__, [&] {
    if (flags) fail(CUDA_ERROR_NOT_SUPPORTED, "the stand-in has no external events");
    auto stream = stream_of(handle);
    auto event = events.at(awaited);
    if (event->capture || (stream->capture && event->milestone.stream))
      wait_in_capture(*stream, *event);
    else if (!stream->capture) stream->submit({}, {event->milestone});
  });
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  return call(__func__, [&] {
    *event = events.add(std::make_shared<Event>(Event{current_context(), flags}));
  });
}

CUresult cuEventDestroy(CUevent event) {
  return call(__func__, [&] { events.remove(event); });
}

CUresult cuEventRecord(CUevent recorded, CUstream handle) {
  return call(__func__, [&] {
    auto stream = stream_of(handle);
    auto event = events.at(recorded);
    if (event->context != stream->context)
      fail(CUDA_ERROR_INVALID_HANDLE, "the event and the stream are of different contexts");
    event->capture = stream->capture, event->captured_tail = stream->captured_tail;
    if (stream->capture) return;
    auto time = event->time = std::make_shared<Clock::time_point>();
    stream->submit({.run = [time] { *time = Clock::now(); }});
    event->milestone = stream->end();
  });
}

CUresult cuEventQuery(CUevent handle) {
  return call(__func__, [&] {
    auto event = uncaptured_event(handle);
    forbid_as_unsafe_in_capture();
    event->milestone.poll();
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return call(__func__, [&] {
    auto event = uncaptured_event(handle);
    forbid_as_unsafe_in_capture();
    count("synchronisations");
    event->milestone.run_until_reached();
    raise_deferred_fault();
  });
}

// This is the time that the interpreter took.
CUresult cuEventElapsedTime(float *milliseconds, CUevent first, CUevent second) {
  return call(__func__, [&] {
    auto start = uncaptured_event(first), end = uncaptured_event(second);
    for (auto &event : {start, end}) {
      if (!event->time || event->flags & CU_EVENT_DISABLE_TIMING)
        fail(CUDA_ERROR_INVALID_HANDLE, "an event has no time");
      if (!event->milestone.is_reached()) fail(CUDA_ERROR_NOT_READY, "an event is not reached");
    }
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
  return call(__func__, [&] {
    stream_of(stream)->submit({CU_GRAPH_NODE_TYPE_HOST, [=] { function(data); }});
  });
}

CUresult standInEnqueue(CUstream stream, void (*function)(void *), void *data) {
  return standInEnqueueOwned(stream, function, data, [](void *) {});
}

CUresult standInEnqueueOwned(CUstream stream, void (*function)(void *), void *data,
                             void (*release)(void *)) {
  std::shared_ptr<void> owned(data, release);
  return call("standInEnqueue", [&] {
    stream_of(stream)->submit({CU_GRAPH_NODE_TYPE_HOST, [=] { function(owned.get()); }});
  });
}
