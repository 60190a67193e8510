//! The peer for placement: kube-scheduler with its API server and one etcd. Nodes are objects with no kubelet behind
//! them.

use std::fs::File;
use std::time::{Duration, Instant};

use gpucloud_client::{CONTROLLER_NAME, Channel};
use gpucloud_integration::{Background, Sandbox, program};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tonic::body::Body;

use crate::etcd::{connect, write_certificate};
use crate::trace::{Amounts, TraceHost, TraceRequest};

const ENDPOINT: &str = "127.0.0.1:6443";
const TOKEN: &str = "benchmark";
const PODS: &str = "/api/v1/namespaces/default/pods";
const GPU: &str = "nvidia.com/gpu";
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Kubernetes {
    pub programs: Vec<Background>,
    ca_pin: Vec<u8>,
}

fn resources([gpus, vcpus, memory_mib]: Amounts) -> Value {
    json!({ GPU: gpus.to_string(), "cpu": vcpus.to_string(), "memory": format!("{memory_mib}Mi") })
}

/// Sends a POST if there is an object, and otherwise a GET.
async fn send(channel: &Channel, path: &str, object: Option<Value>) -> Result<Body, String> {
    let request = http::Request::builder().method(if object.is_some() { "POST" } else { "GET" }).uri(path);
    let request = request.header("authorization", format!("Bearer {TOKEN}")).header("content-type", "application/json");
    let body = object.map(|object| Body::new(object.to_string())).unwrap_or_default();
    let response = channel.send(request.body(body).unwrap()).await.map_err(|status| status.to_string())?;
    if response.status().is_success() {
        Ok(response.into_body())
    } else {
        Err(format!("{path}: {:?}", response.into_body().collect().await.map(|all| all.to_bytes())))
    }
}

async fn create(channel: &Channel, path: &str, object: Value) {
    send(channel, path, Some(object)).await.unwrap().collect().await.unwrap();
}

pub async fn add_node(channel: &Channel, host: &TraceHost) {
    let mut all = resources(host.size);
    all["pods"] = "110".into();
    let node = json!({ "metadata": { "name": host.name }, "status": { "capacity": all, "allocatable": all } });
    create(channel, "/api/v1/nodes", node).await;
}

pub async fn add_pod(channel: &Channel, request: &TraceRequest) {
    assert!(request.models.is_empty(), "the pods have no node affinity");
    let container = json!({ "name": "main", "image": "none", "resources": { "limits": resources(request.size) } });
    create(channel, PODS, json!({ "metadata": { "name": request.name }, "spec": { "containers": [container] } })).await;
}

/// Watches until `count` pods are bound or marked unschedulable. Returns the number of GPUs that the bound pods have.
pub async fn await_scheduling(channel: &Channel, count: usize) -> u64 {
    let watch =
        async |since: &str| send(channel, &format!("{PODS}?watch=true&resourceVersion={since}"), None).await.unwrap();
    let mut version = "0".to_owned();
    let mut events = watch(&version).await;
    let mut unread = Vec::new();
    let mut verdicts = std::collections::HashMap::new();
    while verdicts.len() < count {
        let Some(frame) = timeout(TIMEOUT, events.frame()).await.expect("the scheduler goes on") else {
            // The API server ends a watch that falls behind. Listing every pod again would slow it.
            events = watch(&version).await;
            unread = Vec::new();
            continue;
        };
        unread.extend(frame.unwrap().into_data().unwrap_or_default());
        while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
            let pod = serde_json::from_slice::<Value>(unread.drain(..=end).as_slice()).unwrap()["object"].take();
            assert_eq!(pod["kind"], "Pod", "{pod}");
            version = pod["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
            let gpus = pod["spec"]["containers"][0]["resources"]["limits"][GPU].as_str().unwrap().parse().unwrap();
            let is_bound = pod["spec"]["nodeName"].is_string();
            if is_bound || pod["status"]["conditions"][0]["reason"] == "Unschedulable" {
                verdicts.insert(pod["metadata"]["name"].to_string(), if is_bound { gpus } else { 0 });
            }
        }
    }
    verdicts.values().sum()
}

impl Kubernetes {
    /// Starts the three programs. `scoring` is a strategy of the plugin NodeResourcesFit, which otherwise has its
    /// defaults.
    pub async fn start(sandbox: &Sandbox, scoring: Option<&str>) -> Self {
        let mut all = Self { programs: Vec::new(), ca_pin: write_certificate(sandbox) };
        sandbox.write("tokens.csv", format!("{TOKEN},admin,admin,system:masters\n"));
        let cluster = json!({ "server": format!("https://{ENDPOINT}"), "certificate-authority": "peer.pem", "tls-server-name": CONTROLLER_NAME });
        let kubeconfig = json!({
            "clusters": [{ "name": "it", "cluster": cluster }],
            "users": [{ "name": "it", "user": { "token": TOKEN } }],
            "contexts": [{ "name": "it", "context": { "cluster": "it", "user": "it" } }],
            "current-context": "it",
        });
        sandbox.write("kubeconfig", kubeconfig.to_string());
        let weighed = [GPU, "cpu", "memory"].map(|name| json!({ "name": name, "weight": 1 }));
        let fit = scoring.map(|strategy| json!({ "name": "NodeResourcesFit", "args": { "scoringStrategy": { "type": strategy, "resources": weighed } } }));
        let config = json!({
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            // With the scheduler's default of 50 requests a second, the benchmark would only measure that limit.
            "clientConnection": { "kubeconfig": "kubeconfig", "qps": 5000, "burst": 10_000 },
            "leaderElection": { "leaderElect": false },
            "profiles": [{ "pluginConfig": Vec::from_iter(fit) }],
        });
        sandbox.write("scheduler.json", config.to_string());

        all.spawn(sandbox, "etcd", "--data-dir etcd --logger zap --log-level error");
        let flags = "--etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 192.0.2.1 \
             --tls-cert-file peer.pem --tls-private-key-file peer.key --token-auth-file tokens.csv \
             --service-account-key-file peer.pem --service-account-signing-key-file peer.key --service-account-issuer it \
             --service-cluster-ip-range 10.96.0.0/16 --disable-admission-plugins TaintNodesByCondition,ServiceAccount";
        all.spawn(sandbox, "kube-apiserver", flags);
        let start = Instant::now();
        while async { send(&connect(&all.ca_pin, ENDPOINT).await.ok()?, "/readyz", None).await.ok() }.await.is_none() {
            assert!(start.elapsed() < TIMEOUT, "kube-apiserver is not ready: {}", sandbox.read("kube-apiserver.log"));
            sleep(Duration::from_millis(200)).await;
        }
        all.spawn(sandbox, "kube-scheduler", "--config scheduler.json --secure-port 0");
        all
    }

    fn spawn(&mut self, sandbox: &Sandbox, name: &str, flags: &str) {
        let log = File::create(sandbox.path(&format!("{name}.log"))).unwrap();
        let spawned = sandbox.command(program(name)).args(flags.split_whitespace()).stderr(log).spawn();
        self.programs.push(Background(spawned.unwrap()));
    }

    pub async fn connect(&self) -> Channel {
        connect(&self.ca_pin, ENDPOINT).await.unwrap()
    }
}
