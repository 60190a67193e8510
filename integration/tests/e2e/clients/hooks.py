"""For schemathesis: names of things that exist, so that its requests get past the lookups."""

import json
import os
import re
import zlib

import schemathesis

KNOWN = json.loads(os.environ["KNOWN"])
ENDS_IT = re.compile("Delete|Remove|Revoke|Drain|Cordon|Watch|ReadVmLog|ReadJobLog")

# One object is a stream of one.
schemathesis.serializer.alias("application/x-ndjson", "application/json")


@schemathesis.hook
def before_call(context, case, kwargs):
    body = case.body
    if not isinstance(body, dict) or ENDS_IT.search(case.path):
        return
    if zlib.crc32(ascii(body).encode()) % 4:
        names = KNOWN.keys() & body.keys()
        case.body = body | {it: KNOWN[it] for it in names if isinstance(body[it], str)}
