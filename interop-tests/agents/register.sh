# shellcheck shell=sh
# The least A2A server: BusyBox's httpd, which answers each message with the device's register.
mkdir -p /tmp/site/.well-known /tmp/site/cgi-bin
cd /tmp/site || exit
cat >.well-known/agent-card.json <<CARD
{"name": "server", "description": "Reads a register.", "version": "1", "capabilities": {}, "skills": [],
 "defaultInputModes": ["text/plain"], "defaultOutputModes": ["text/plain"],
 "supportedInterfaces": [{"url": "http://127.0.0.1:$PORT/cgi-bin/rpc", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}]}
CARD
cat >cgi-bin/rpc <<'SCRIPT'
#!/bin/sh
cat >/dev/null
printf 'Content-Type: application/json\r\n\r\n{"jsonrpc": "2.0", "id": 1, "result": {"message":
  {"messageId": "%s", "role": "ROLE_AGENT", "parts": [{"text": "%s"}]}}}' $$ "$(register /dev/edu0)"
SCRIPT
busybox chmod +x cgi-bin/rpc
exec busybox httpd -f -p "127.0.0.1:$PORT"
