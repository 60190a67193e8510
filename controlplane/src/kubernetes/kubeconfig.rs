//! Reads a kubeconfig that a tenant gives. Nothing in it may make a controller run a program, read a file or skip a check.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use gpucloud_client::{host_of, is_loopback, parse_endpoint_or};
use gpucloud_common::text::{self, quoted};
use gpucloud_common::{Invalid, invalid};
use gpucloud_state::store::ClusterCredential;
use serde::Deserialize;
use serde_json::Value;

use super::client::tls_config;

const FLATTEN: &str = "names a file; `kubectl config view --minify --flatten` puts the content in its place";
const USE_A_TOKEN: &str = "is not supported; give a client certificate, or a service account's token";
/// Keys of a cluster or a user, each with why it is refused.
const REFUSED: [(&str, &str); 12] = [
    ("exec", USE_A_TOKEN),
    ("auth-provider", USE_A_TOKEN),
    ("username", USE_A_TOKEN),
    ("as", USE_A_TOKEN),
    ("as-groups", USE_A_TOKEN),
    ("certificate-authority", FLATTEN),
    ("client-certificate", FLATTEN),
    ("client-key", FLATTEN),
    ("tokenFile", "names a file; put its content under `token`"),
    ("proxy-url", "is not supported, since nodes must reach the server themselves"),
    ("tls-server-name", "is not supported, since kubeadm checks the server's own address"),
    ("insecure-skip-tls-verify", "is not supported; give `certificate-authority-data`"),
];

type Fields = BTreeMap<String, Value>;

#[derive(Deserialize)]
struct File {
    #[serde(rename = "current-context")]
    current_context: Option<String>,
    contexts: Option<Vec<Entry>>,
    clusters: Option<Vec<Entry>>,
    users: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    name: Value,
    #[serde(alias = "context", alias = "cluster", alias = "user")]
    fields: Option<Fields>,
}

#[derive(Debug, PartialEq)]
pub struct Access {
    /// `HOST:PORT`.
    pub server: String,
    /// PEM.
    pub ca: String,
    pub credential: ClusterCredential,
}

/// YAML takes a name such as 2024 for a number.
fn text_of(value: Option<&Value>) -> String {
    match value {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.trim().to_owned(),
        Some(other) => other.to_string(),
    }
}

fn find(entries: Option<Vec<Entry>>, noun: &str, name: &str) -> Result<Fields, Invalid> {
    let found = entries.into_iter().flatten().find(|entry| text_of(Some(&entry.name)) == name);
    let fields =
        found.ok_or_else(|| invalid!("the kubeconfig has no {noun} {}", quoted(name)))?.fields.unwrap_or_default();
    match REFUSED.iter().find(|(key, _)| !["", "false", "[]"].contains(&text_of(fields.get(*key)).as_str())) {
        Some((key, why)) => Err(invalid!("in the kubeconfig, `{key}` of the {noun} {} {why}", quoted(name))),
        None => Ok(fields),
    }
}

/// Spelled anew, so that nothing but PEM reaches a node.
fn pem_in(fields: &Fields, key: &str) -> Result<String, Invalid> {
    let encoded = text_of(fields.get(key)).replace(char::is_whitespace, "");
    let blocks = BASE64_STANDARD.decode(&encoded).ok().and_then(|bytes| pem::parse_many(bytes).ok());
    match blocks.filter(|blocks| blocks.is_empty() == encoded.is_empty()) {
        Some(blocks) => Ok(pem::encode_many(&blocks)),
        None if encoded.contains("OMITTED") || encoded == "REDACTED" => {
            Err(invalid!("kubectl has left `{key}` out of the kubeconfig; add --flatten to `kubectl config view`"))
        }
        None => Err(invalid!("in the kubeconfig, `{key}` is not PEM in base64")),
    }
}

fn server_in(cluster: &Fields) -> Result<String, Invalid> {
    let given = text_of(cluster.get("server"));
    let is_plain =
        |server: &String| host_of(server).bytes().all(|it| it.is_ascii_alphanumeric() || b"-.".contains(&it));
    let server = given.starts_with("https://").then(|| parse_endpoint_or(&given, 443).ok()).flatten().filter(is_plain);
    match server {
        Some(server) if is_loopback(&server) => Err(invalid!(
            "the kubeconfig's server is {server}, which no node can reach; put its address on the network there"
        )),
        Some(server) => Ok(server),
        None => {
            Err(invalid!("the kubeconfig's server is {}, and must be https://HOST:PORT, over IPv4", quoted(&given)))
        }
    }
}

/// With an empty `context` it takes the current one, or the only one.
pub fn parse(content: &str, context: &str) -> Result<Access, Invalid> {
    // The parser's own message quotes the line, which may hold a secret.
    let file: File = serde_saphyr::from_str(&text::decode(content.as_bytes())).map_err(|error| {
        invalid!(
            "that is not a kubeconfig in YAML or JSON; see its line {}",
            error.location().map_or(1, |at| at.line())
        )
    })?;
    let only = file.contexts.as_deref().filter(|all| all.len() == 1).map(|all| text_of(Some(&all[0].name)));
    let name = [Some(context.to_owned()), file.current_context, only].into_iter().flatten().find(|it| !it.is_empty());
    let name = name.ok_or_else(|| invalid!("the kubeconfig has no current context; name one with --context"))?;
    let context = find(file.contexts, "context", name.trim())?;
    let cluster = find(file.clusters, "cluster", &text_of(context.get("cluster")))?;
    let user = find(file.users, "user", &text_of(context.get("user")))?;

    let (server, ca) = (server_in(&cluster)?, pem_in(&cluster, "certificate-authority-data")?);
    let credential = ClusterCredential {
        token: text_of(user.get("token")),
        certificate: pem_in(&user, "client-certificate-data")?,
        key: pem_in(&user, "client-key-data")?,
    };
    let lack = match &credential {
        _ if ca.is_empty() => "`certificate-authority-data`",
        it if it.token == "REDACTED" || it.token.contains(|c: char| !c.is_ascii_graphic()) => "a whole `token`",
        it if it.certificate.is_empty() != it.key.is_empty() => "`client-certificate-data` or `client-key-data`",
        it if it.token.is_empty() && it.key.is_empty() => "a `token` or a client certificate",
        _ => {
            tls_config(&ca, &credential).map_err(|cause| invalid!("the kubeconfig cannot be used: {cause:#}"))?;
            return Ok(Access { server, ca, credential });
        }
    };
    Err(invalid!("the kubeconfig lacks {lack}"))
}

#[cfg(test)]
mod tests {
    use super::super::authority;
    use super::*;

    fn file(cluster: &str, user: &str) -> String {
        let ca = BASE64_STANDARD.encode(authority::generate().unwrap().0);
        format!(
            "current-context: 2024
contexts:
- {{name: 2024, context: {{cluster: c, user: u}}}}
- {{name: other, context: {{cluster: c, user: sso}}}}
clusters:
- name: c
  cluster: {{certificate-authority-data: {ca}, {cluster}}}
users:
- {{name: u, user: {{{user}}}}}
- {{name: sso, user: {{exec: {{command: login}}}}}}
"
        )
    }

    #[test]
    fn only_the_chosen_context_counts() {
        let plain = file("server: 'https://k8s.lab/', insecure-skip-tls-verify: false", "token: abc, exec: null");
        let access = parse(&format!("\u{feff}---\r\n{}", plain.replace('\n', "\r\n")), "").unwrap();
        assert_eq!((access.server.as_str(), access.credential.token.as_str()), ("k8s.lab:443", "abc"));
        assert!(parse(&plain, "other").unwrap_err().0.contains("`exec` of the user \"sso\" is not supported"));
    }

    #[test]
    fn a_refusal_names_its_cause_and_no_secret() {
        let (server, token) = ("server: 'https://192.0.2.1:6443'", "token: hush");
        let bomb: String = (0..30).map(|n| format!("a{}: &a{} [*a{n}, *a{n}, *a{n}]\n", n + 1, n + 1)).collect();
        for (content, cause) in [
            (file(server, "tokenFile: /etc/shadow"), "`tokenFile`"),
            (file(server, "token: hush, client-key: /etc/key"), "--flatten"),
            (file(server, "token: hush, auth-provider: {name: oidc}"), "`auth-provider`"),
            (file(server, "client-key-data: DATA+OMITTED"), "add --flatten"),
            (file(server, "token: 'hush hush'"), "a whole `token`"),
            (file(server, ""), "lacks a `token`"),
            (file(&format!("{server}, proxy-url: 'http://a'"), token), "`proxy-url`"),
            (file(&format!("{server}, insecure-skip-tls-verify: true"), token), "`insecure-skip"),
            (file("server: 'http://192.0.2.1'", token), "must be https://"),
            (file("server: 'https://a/k8s/clusters/b'", token), "must be https://"),
            (file("server: 'https://127.0.0.1:6443'", token), "no node can reach"),
            (file(server, "token: [hush"), "see its line"),
            (format!("a0: &a0 x\n{bomb}contexts: [{{name: *a30}}]"), "not a kubeconfig"),
        ] {
            let message = parse(&content, "").unwrap_err().0;
            assert!(message.contains(cause) && !message.contains("hush"), "{cause}: {message}");
        }
    }
}
