//! Tests of what programs that call the API directly can rely on.

use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_api::{REQUEST_ID_HEADER, RETRY_HEADER};
use gpucloud_client::token::Token;
use gpucloud_integration::{Cloud, run};
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

const HOST: &str = "big,a6000,8,64,524288";

#[test]
fn a_client_refuses_a_server_of_another_cloud() {
    let cloud = Cloud::simulated(HOST, "");
    let foreign = Token { ca_pin: vec![7; 32], ..cloud.context().token.parse().unwrap() };
    run(cloud.gcloudctl("status").env("GCLOUDCTL_TOKEN", foreign.reveal())).fails(4, "from another CA");
}

#[tokio::test]
async fn health_and_reflection_answer_a_user() {
    let cloud = Cloud::simulated(HOST, "");
    let client = cloud.client();
    let channel = client.channel().await.unwrap();
    let health = HealthClient::new(channel.clone()).check(client.request(HealthCheckRequest::default())).await;
    assert_eq!(health.unwrap().get_ref().status(), ServingStatus::Serving);

    let list =
        ServerReflectionRequest { host: String::new(), message_request: Some(MessageRequest::ListServices("".into())) };
    let reply =
        ServerReflectionClient::new(channel).server_reflection_info(client.request(tokio_stream::once(list))).await;
    let reply = reply.unwrap().into_inner().message().await.unwrap().unwrap();
    let Some(MessageResponse::ListServicesResponse(list)) = reply.message_response else { panic!("{reply:?}") };
    assert!(list.service.iter().any(|service| service.name == "gpucloud.v1.VmService"));
}

#[tokio::test]
async fn an_attempt_that_arrives_after_its_retry_was_refused_does_nothing() {
    let mut cloud = Cloud::simulated(HOST, "");
    let create = async |cloud: &Cloud, id: &str, is_retry: bool| {
        let client = cloud.client();
        let mut request = client.request(CreateVmRequest { gpu: "a6000".into(), ..Default::default() });
        request.metadata_mut().insert(REQUEST_ID_HEADER, id.parse().unwrap());
        if is_retry {
            request.metadata_mut().insert(RETRY_HEADER, "1".parse().unwrap());
        }
        VmServiceClient::new(client.channel().await.unwrap()).create_vm(request).await.err().map(|why| why.code())
    };
    cloud.ctl("vm create all --gpu a6000x8").ok();
    let refused = Some(Code::ResourceExhausted);
    assert_eq!([create(&cloud, "retried", true).await, create(&cloud, "plain", false).await], [refused; 2]);
    cloud.ctl("vm delete all -y").ok();
    cloud.kill();
    cloud.start("");
    assert_eq!([create(&cloud, "retried", false).await, create(&cloud, "plain", false).await], [refused, None]);
    assert_eq!(cloud.list("vm").len(), 1);
}

#[tokio::test]
async fn a_repeated_request_acts_once_even_across_a_restart() {
    let mut cloud = Cloud::simulated(HOST, "");
    let create = async |cloud: &Cloud, gpu: &str| {
        let client = cloud.client();
        let mut request = client.request(CreateVmRequest { gpu: gpu.into(), ..Default::default() });
        request.metadata_mut().insert(REQUEST_ID_HEADER, "once".parse().unwrap());
        VmServiceClient::new(client.channel().await?).create_vm(request).await.map(|vm| vm.into_inner().id)
    };
    let (first, twin) = tokio::join!(create(&cloud, "a6000x8"), create(&cloud, "a6000x8"));
    cloud.kill();
    cloud.start("");
    let id = first.unwrap();
    assert_eq!([twin.unwrap(), create(&cloud, "a6000x8").await.unwrap()], [id.clone(), id]);
    assert_eq!(create(&cloud, "none").await.unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(cloud.list("vm").len(), 1);
}

#[tokio::test]
async fn pages_neither_skip_nor_repeat_when_the_list_changes() {
    let cloud = Cloud::simulated(HOST, "");
    for name in ["a", "b", "c", "d"] {
        cloud.ctl(&format!("vm create {name}")).ok();
    }
    let client = cloud.client();
    let page = async |token| {
        let request = ListVmsRequest { page: Some(Page { size: 2, token }), ..Default::default() };
        let reply = gpucloud_client::call!(client, VmServiceClient.list_vms, request).await.unwrap();
        (reply.vms.into_iter().map(|vm| vm.name).collect::<String>(), reply.next_page_token)
    };
    let (names, token) = page(String::new()).await;
    cloud.ctl("vm delete a -y").ok();
    assert_eq!((names.as_str(), page(token).await), ("ab", ("cd".to_owned(), String::new())));
}
