//! Answers the paths of EC2's instance metadata service, with and without session tokens.

use serde_json::json;

use super::Metadata;
use super::http::{Request, Response};

const TTL_HEADER: &str = "X-aws-ec2-metadata-token-ttl-seconds";
const TOKEN_HEADER: &str = "X-aws-ec2-metadata-token";
const MAX_TTL_S: i64 = 21_600;

pub fn answer(metadata: &Metadata, request: &Request, path: &str) -> Response {
    let boot = &metadata.boot;
    let now = jiff::Timestamp::now().as_second();
    // Tokens are optional and guard no secret, so a token only names its VM and its expiry. No token is stored.
    let expiry = |token: &str| token.strip_prefix(&boot.vm_id)?.strip_prefix('.')?.parse::<i64>().ok();
    let is_invalid = |token: &str| expiry(token).is_none_or(|expiry| expiry < now);
    match (request.method, path) {
        ("PUT", "api/token") if request.header("X-Forwarded-For").is_some() => Response::status(403),
        ("PUT", "api/token") => match request.header(TTL_HEADER).and_then(|ttl| ttl.parse().ok()) {
            Some(ttl @ 1..=MAX_TTL_S) => {
                Response::text(format!("{}.{}", boot.vm_id, now + ttl)).header(TTL_HEADER, ttl)
            }
            _ => Response::status(400),
        },
        ("GET", _) if request.header(TOKEN_HEADER).is_some_and(is_invalid) => Response::status(401),
        ("GET", _) => look_up(metadata, path).map_or(Response::status(404), Response::text),
        _ => Response::status(405),
    }
}

fn look_up(metadata: &Metadata, path: &str) -> Option<String> {
    let boot = &metadata.boot;
    Some(match path.trim_end_matches('/') {
        "meta-data/spot/instance-action" => {
            let notice = metadata.notice()?;
            json!({"action": notice.action(), "time": notice.time()}).to_string()
        }
        "meta-data/spot/termination-time" => metadata.notice().filter(|notice| notice.deletes)?.time(),
        "meta-data/events/maintenance/scheduled" => "[]".to_owned(),
        "meta-data/instance-id" => boot.vm_id.clone(),
        "meta-data/instance-type" => boot.instance_type.clone(),
        "meta-data/instance-life-cycle" => if boot.spot { "spot" } else { "on-demand" }.to_owned(),
        "meta-data/hostname" | "meta-data/local-hostname" => boot.name.clone(),
        "meta-data/local-ipv4" => boot.address.to_string(),
        // There is no zone or region, here or in the document, because AWS's tools would send their requests there.
        "dynamic/instance-identity/document" => json!({
            "accountId": "gpucloud",
            "instanceId": boot.vm_id,
            "instanceType": boot.instance_type,
            "privateIp": boot.address,
        })
        .to_string(),
        _ => return None,
    })
}
