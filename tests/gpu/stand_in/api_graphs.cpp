// Capturing, building, updating and launching graphs.
#include <algorithm>

#include "launching.h"

namespace {

struct Executable {
  Graph graph;
  CUcontext context;
};
Handles<CUgraphExec, Executable> executables{"executable graph"};

size_t position_of(const Graph &graph, CUgraphNode handle) {
  auto found = std::ranges::find(graph.nodes, handle, &Node::handle);
  if (found == graph.nodes.end()) fail(CUDA_ERROR_INVALID_VALUE, "the node is not in the graph");
  return found - graph.nodes.begin();
}

Node &node_in_any_graph(CUgraphNode handle) {
  for (auto &[_, graph] : graphs.live)
    for (Node &node : graph->nodes)
      if (node.handle == handle) return node;
  fail(CUDA_ERROR_INVALID_VALUE, "the node is in no live graph");
}

void set_launch(Node &node, const CUDA_KERNEL_NODE_PARAMS &launch, CUcontext context) {
  if (node.work.type != CU_GRAPH_NODE_TYPE_KERNEL)
    fail(CUDA_ERROR_INVALID_VALUE, "the node is no kernel");
  node.work = kernel_work(launch, context);
}

// Of the nodes that are ready, the newest runs first, so that a missing edge changes the answer.
void run_nodes(const std::vector<Node> &nodes) {
  std::vector<size_t> awaited(nodes.size());
  std::vector<std::vector<size_t>> dependants(nodes.size());
  std::set<size_t> ready;
  for (size_t position = 0; position < nodes.size(); ++position) {
    for (size_t earlier : nodes[position].dependencies) dependants[earlier].push_back(position);
    if (!(awaited[position] = nodes[position].dependencies.size())) ready.insert(position);
  }
  while (!ready.empty()) {
    size_t position = ready.extract(std::prev(ready.end())).value();
    nodes[position].work.run();
    for (size_t later : dependants[position])
      if (!--awaited[later]) ready.insert(later);
  }
}

// Whether the stream that began a capture has waited for every node.
bool is_joined(const Graph &graph, std::set<size_t> reached) {
  for (size_t position = graph.nodes.size(); position--;) {
    if (!reached.contains(position)) return false;
    auto &dependencies = graph.nodes[position].dependencies;
    reached.insert(dependencies.begin(), dependencies.end());
  }
  return true;
}

CUgraphExecUpdateResult compare(const Graph &old, const Graph &given) {
  if (!std::ranges::equal(old.nodes, given.nodes, {}, &Node::dependencies, &Node::dependencies))
    return CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
  auto type = [](const Node &node) { return node.work.type; };
  return std::ranges::equal(old.nodes, given.nodes, {}, type, type)
             ? CU_GRAPH_EXEC_UPDATE_SUCCESS
             : CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
}

}  // namespace

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return call(__func__, [&] {
    auto stream = stream_of(handle);
    if (stream->is_legacy)
      fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot be captured");
    if (stream->capture) fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is already being captured");
    stream->capture =
        std::make_shared<Capture>(Capture{{}, mode, std::this_thread::get_id(), stream.get()});
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
  return call(__func__, [&] {
    *graph = nullptr;
    auto stream = stream_of(handle);
    auto capture = stream->capture;
    if (!capture) fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is not being captured");
    if (capture->origin != stream.get())
      break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
                    "another stream began the capture");
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        capture->thread != std::this_thread::get_id())
      break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
                    "another thread began the capture");
    bool has_joined = is_joined(capture->graph, stream->captured_tail);
    capture->origin = nullptr;
    for (auto &member : all_streams())
      if (member->capture == capture) member->capture = nullptr, member->captured_tail = {};
    if (capture->is_invalidated)
      fail(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier call broke the capture");
    if (!has_joined) fail(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "a forked stream was not joined");
    *graph = graphs.add(std::make_shared<Graph>(std::move(capture->graph)));
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
  return call(__func__, [&] {
    auto stream = stream_of(handle);
    for (auto &other : all_streams())
      if (stream->is_legacy && other->capture && other->is_blocking &&
          other->context == stream->context)
        fail(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "a blocking stream is being captured");
    *status = !stream->capture                  ? CU_STREAM_CAPTURE_STATUS_NONE
              : stream->capture->is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  return call(__func__, [&] { std::swap(*mode, thread_capture_mode); });
}

CUresult cuGraphCreate(CUgraph *graph, unsigned) {
  return call(__func__, [&] { *graph = graphs.add(std::make_shared<Graph>()); });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call(__func__, [&] { graphs.remove(graph); });
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph handle, const CUgraphNode *dependencies,
                              size_t dependency_count, const CUDA_KERNEL_NODE_PARAMS *launch) {
  return call(__func__, [&] {
    auto graph = graphs.at(handle);
    std::set<size_t> earlier;
    for (size_t j = 0; j < dependency_count; ++j)
      earlier.insert(position_of(*graph, dependencies[j]));
    *node = graph->nodes[graph->add(kernel_work(*launch, current_context()), earlier)].handle;
  });
}

CUresult cuGraphKernelNodeSetParams(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *launch) {
  return call(__func__, [&] { set_launch(node_in_any_graph(node), *launch, current_context()); });
}

CUresult cuGraphGetNodes(CUgraph handle, CUgraphNode *nodes, size_t *count) {
  return call(__func__, [&] {
    auto &all = graphs.at(handle)->nodes;
    for (size_t j = 0; nodes && j < *count; ++j)
      nodes[j] = j < all.size() ? all[j].handle : nullptr;
    *count = nodes ? std::min(*count, all.size()) : all.size();
  });
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) {
  return call(__func__, [&] { *type = node_in_any_graph(node).work.type; });
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long) {
  return call(__func__, [&] {
    *executable = executables.add(
        std::make_shared<Executable>(Executable{*graphs.at(graph), current_context()}));
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return call(__func__, [&] { executables.remove(executable); });
}

CUresult cuGraphExecUpdate(CUgraphExec handle, CUgraph graph, CUgraphExecUpdateResultInfo *info) {
  return call(__func__, [&] {
    Graph &old = executables.at(handle)->graph, &given = *graphs.at(graph);
    *info = {compare(old, given)};
    if (info->result) fail(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE, "the graphs differ in form");
    for (size_t j = 0; j < old.nodes.size(); ++j) old.nodes[j].work = given.nodes[j].work;
  });
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec handle, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS *launch) {
  return call(__func__, [&] {
    auto executable = executables.at(handle);
    node_in_any_graph(node);  // The manual says that the original must still exist.
    Graph &graph = executable->graph;
    set_launch(graph.nodes[position_of(graph, node)], *launch, executable->context);
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  return call(__func__, [&] {
    auto stream = stream_of(handle);
    forbid_if_capturing(*stream);
    // A copy, since a later update leaves a queued launch alone.
    stream->submit({CU_GRAPH_NODE_TYPE_GRAPH,
                    [nodes = executables.at(executable)->graph.nodes] { run_nodes(nodes); }});
    count("graph launches");
  });
}
