// Events that stand for all the work of a context.
#include "streams.h"

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  return call(__func__, [&] {
    check_context(context);
    std::vector<Milestone> ends;
    for (auto &stream : all_streams())
      if (stream->context == context) forbid_if_capturing(*stream), ends.push_back(stream->end());
    auto joining = make_stream(context, false);
    joining->submit({}, ends);
    CUstream handle = streams.add(joining);
    CUresult recorded = cuEventRecord(event, handle);
    streams.remove(handle);
    if (recorded) fail(recorded, "the event is not one of this context");
  });
}
