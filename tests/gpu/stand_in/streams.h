// Streams, which run nothing until something waits for it, and the graphs that they capture.
#pragma once

#include <deque>
#include <set>
#include <thread>
#include <vector>

#include "driver.h"

struct Work {
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
  std::function<void()> run = [] {};
};

struct Node {
  CUgraphNode handle;
  Work work;
  std::set<size_t> dependencies;  // Positions of earlier nodes.
};

struct Graph {
  std::vector<Node> nodes;
  size_t add(Work work, std::set<size_t> dependencies);
};
extern Handles<CUgraph, Graph> graphs;

struct Stream;

struct Capture {
  Graph graph;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  Stream *origin;
  bool is_invalidated = false;
};

// The moment at which a stream has done so many pieces of work.
struct Milestone {
  std::shared_ptr<Stream> stream;
  uint64_t count = 0;

  bool is_reached() const;
  void run_until_reached() const;
  // The first poll of unfinished work says so. The next runs it, so that a loop of them ends.
  void poll() const;
};

struct Stream : std::enable_shared_from_this<Stream> {
  struct Queued {
    Work work;
    std::vector<Milestone> awaited;
  };

  CUcontext context;
  bool is_legacy = false, is_blocking = true;
  std::deque<Queued> queue;
  uint64_t done = 0, polled = 0;
  std::shared_ptr<Capture> capture;
  std::set<size_t> captured_tail;

  Milestone end() { return {shared_from_this(), done + queue.size()}; }
  // Queues the work, or captures it.
  void submit(Work work, std::vector<Milestone> awaited = {});
  // Counts a synchronisation, and raises any fault of the work.
  void synchronise();
};
extern Handles<CUstream, Stream> streams;

std::shared_ptr<Stream> make_stream(CUcontext, bool is_blocking);
// Null and the two constant handles name streams of the current context.
std::shared_ptr<Stream> stream_of(CUstream);
// Those that are destroyed too, while they still have work.
std::vector<std::shared_ptr<Stream>> all_streams();

void finish_streams_of(CUcontext);
void synchronise_context(CUcontext);

// Invalidates the capture, and fails.
[[noreturn]] void break_capture(Capture &, CUresult code, const char *reason);
void forbid_if_capturing(Stream &);
// For calls that the capture's mode may forbid, such as allocations.
void forbid_as_unsafe_in_capture();
extern thread_local CUstreamCaptureMode thread_capture_mode;
