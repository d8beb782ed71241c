#!/usr/bin/env bash
# Build the image with no Docker engine, and have the server in it answer a rewrite.
# It needs root, buildah and debootstrap. DEBIAN_MIRROR overrides debootstrap's own.
set -euo pipefail
cd "$(dirname "$0")/.."

work="$(mktemp -d)"
server=""
trap '[ -z "$server" ] || kill "$server"; wait; rm -rf "$work"' EXIT
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
in_store() { buildah --root "$work/store" --runroot "$work/run" "$@"; }

debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates \
    bookworm "$work/base" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >"$work/log" || { tail "$work/log"; exit 1; }
base="$(in_store from scratch)"
in_store add --quiet "$base" "$work/base" / >/dev/null
in_store config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$base"
in_store commit --quiet --rm "$base" localhost/base >/dev/null
in_store bud --format docker --build-arg BASE_IMAGE=localhost/base --tag localhost/graphwright \
    --volume /etc/ssl/certs:/etc/ssl/certs:ro --build-arg PIP_CERT=/etc/ssl/certs/ca-certificates.crt .

container="$(in_store from localhost/graphwright)"
inside() { in_store run --env GRAPHWRIGHT_LISTEN=127.0.0.1:50151 "$container" -- "$@"; }
[ "$(inside id -u)" != 0 ]
buildah --root "$work/store" --runroot "$work/run" run --env GRAPHWRIGHT_LISTEN=127.0.0.1:50151 \
    "$container" -- graphwright serve --workers 1 &
server=$!
for _ in $(seq 60); do inside python -m graphwright._server.probe && break || sleep 2; done

cat >"$work/model.pbtxt" <<'MODEL'
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "same" op: "Identity" input: "x" attr { key: "T" value { type: DT_FLOAT } } }
node { name: "y" op: "Tanh" input: "same" attr { key: "T" value { type: DT_FLOAT } } }
MODEL
"${GRAPHWRIGHT:-.venv/bin/graphwright}" rewrite "$work/model.pbtxt" -o "$work/out.pb" -p inference \
    --verify require --server 127.0.0.1:50151
