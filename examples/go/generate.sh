#!/bin/sh
# Writes the package pb. The protos name no Go package, so `M` options give them one.
set -eu
cd "$(dirname "$0")"
v1=graphwright_protos/v1
pb=graphwright-client/pb
options="module=graphwright-client,M$v1/rewriter.proto=$pb,M$v1/report.proto=$pb"
protoc -I ../../protos --go_out="$options:." --go-grpc_out="$options:." \
    $v1/rewriter.proto $v1/report.proto
