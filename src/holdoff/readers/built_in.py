"""The readers that come with holdoff. Like those of other packages, each is imported when its error first occurs."""

# Errors that are a status and nothing more, so a pattern for the code beats one for the class. Any other error is
# matched by its class first, so that giving it a reader does not change a policy that names the class.
ANSWERS = frozenset(
    {
        "grpc.RpcError",
        "connectrpc.errors.ConnectError",
        "httpx.HTTPStatusError",
        "requests.exceptions.HTTPError",
        "aiohttp.client_exceptions.ClientResponseError",
        "urllib.error.HTTPError",
        "monarch._rust_bindings.monarch_hyperactor.supervision.SupervisionError",
        "subprocess.CalledProcessError",
    }
)

READERS = {
    "aiohttp.ClientResponseError": "http:read_response_error",
    "anthropic.APIError": "llm:read_api_error",
    "asyncpg.PostgresError": "sql:read_driver_error",
    "boto3.S3UploadFailedError": "aws:read_upload_error",
    "botocore.BotoCoreError": "aws:read_connection_error",
    "botocore.ClientError": "aws:read_client_error",
    "connectrpc.ConnectError": "grpc:read_connect_error",
    "google.api_core.GoogleAPICallError": "google:read_call_error",
    "grpc.RpcError": "grpc:read_rpc_error",
    "grpclib.GRPCError": "grpc:read_grpclib_error",
    "httpx.HTTPStatusError": "http:read_error_with_response",
    "httpx2.HTTPStatusError": "http:read_error_with_response",
    "kubernetes.ApiException": "kubernetes:read_api_exception",
    "kubernetes_asyncio.ApiException": "kubernetes:read_api_exception",
    "monarch.SupervisionError": "monarch:read_supervision_error",
    "openai.APIError": "llm:read_api_error",
    "psycopg.Error": "sql:read_driver_error",
    "psycopg2.Error": "sql:read_driver_error",
    "requests.HTTPError": "http:read_error_with_response",
    "sqlalchemy.DBAPIError": "sql:read_sqlalchemy_error",
    "subprocess.CalledProcessError": "process:read_called_process_error",
    "urllib.HTTPError": "http:read_response_error",
    "urllib3.MaxRetryError": "http:read_spent_retries",
}

# For an error that no reader knows. One that has none of these attributes is not looked at.
UNKNOWN, CARRIERS = "unknown:read_carried_response", frozenset({"response", "resp", "headers"})
