"""The messages with which both receivers answer."""

from google.protobuf.duration_pb2 import Duration
from google.rpc import code_pb2, error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

from spanjudge.collector.checking import Checked
from spanjudge.collector.limits import BadRequest, TooLarge
from spanjudge.collector.otlp.messages import Message

RETRY_AFTER_S = 1  # SDKs drop a batch if the hint is longer than what is left of their 10 seconds
RETRY_INFO = error_details_pb2.RetryInfo(retry_delay=Duration(seconds=RETRY_AFTER_S))


def success(checked: Checked) -> Message:
    """The export response, with a partial success if anything was rejected."""
    if checked.entry.table == "spans":
        spans = traces.ExportTracePartialSuccess(rejected_spans=checked.rejected, error_message=checked.message)
        return traces.ExportTraceServiceResponse(partial_success=spans if checked.rejected else None)
    records = logs.ExportLogsPartialSuccess(rejected_log_records=checked.rejected, error_message=checked.message)
    return logs.ExportLogsServiceResponse(partial_success=records if checked.rejected else None)


def failure(error: Exception) -> Message:
    """A `google.rpc.Status`. It asks for a retry unless the request itself is at fault."""
    if isinstance(error, BadRequest):
        code = code_pb2.RESOURCE_EXHAUSTED if isinstance(error, TooLarge) else code_pb2.INVALID_ARGUMENT
        return status_pb2.Status(code=code, message=str(error))
    status = status_pb2.Status(code=code_pb2.UNAVAILABLE, message=str(error))
    status.details.add().Pack(RETRY_INFO)
    return status
