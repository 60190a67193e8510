//! Handles the console's forms, which are posted to `/do/ACTION`. Each action is one call of the API.

use gpucloud_api::v1::gpu_service_client::GpuServiceClient;
use gpucloud_api::v1::host_service_client::HostServiceClient;
use gpucloud_api::v1::job_service_client::JobServiceClient;
use gpucloud_api::v1::offer_service_client::OfferServiceClient;
use gpucloud_api::v1::quota_service_client::QuotaServiceClient;
use gpucloud_api::v1::share_service_client::ShareServiceClient;
use gpucloud_api::v1::ssh_key_service_client::SshKeyServiceClient;
use gpucloud_api::v1::token_service_client::TokenServiceClient;
use gpucloud_api::v1::user_service_client::UserServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::volume_service_client::VolumeServiceClient;
use gpucloud_api::v1::webhook_service_client::WebhookServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{Client, call, list};
use gpucloud_common::money::parse_money;
use gpucloud_common::units::parse_mib;
use gpucloud_common::{Invalid, invalid};
use maud::html;
use tonic::Status;

use crate::context::PageContext;
use crate::pages::{Page, launch};
use crate::web::{Fields, Response};
use crate::{Result, layout, sign_in, widgets};

pub async fn run(context: &PageContext<'_>) -> Result<Response> {
    let form = &context.request.form;
    let client = &match context.request.form_request_id() {
        Some(id) => context.client.clone().with_request_id(id, false),
        None => context.client.clone(),
    };
    if form.get("csrf") != context.request.csrf() {
        return Err(Status::permission_denied("this form is not of your present session; load its page again"));
    }
    match context.request.path.strip_prefix("/do/").unwrap_or_default() {
        "sign-out" => sign_out(context).await,
        "launch" => {
            let vm = call!(client, VmServiceClient.create_vm, launch::request(form)?).await?;
            Ok(Response::redirect(&context.link(&format!("/vms/{}", vm.name))))
        }
        "delete-vm" => {
            call!(client, VmServiceClient.delete_vm, DeleteVmRequest { vm: form.get("target").to_owned() }).await?;
            Ok(Response::redirect(&context.link("/vms")))
        }
        "create-token" => create_token(context, client, form).await,
        "create-webhook" => create_webhook(context, client, form).await,
        action => {
            apply_change(client, action, form).await?;
            Ok(Response::redirect(form.get("back")))
        }
    }
}

async fn create_token(context: &PageContext<'_>, client: &Client, form: &Fields) -> Result<Response> {
    let request = CreateTokenRequest {
        user: form.get("user").to_owned(),
        note: form.get("note").to_owned(),
        ..Default::default()
    };
    let token = call!(client, TokenServiceClient.create_token, request).await?;
    show_secret(context, &format!("A token for {}", token.user), &token.token, &token.warnings, "/access").await
}

async fn create_webhook(context: &PageContext<'_>, client: &Client, form: &Fields) -> Result<Response> {
    let mut topics = Vec::new();
    for topic in form.all("on") {
        topics.push(i32::from(topic.parse::<webhook::Topic>()?));
    }
    if topics.is_empty() {
        return Err(Status::invalid_argument("choose at least one topic"));
    }
    let request = CreateWebhookRequest {
        name: form.get("name").to_owned(),
        url: form.get("url").to_owned(),
        topics,
        whole_cloud: false,
    };
    let webhook = call!(client, WebhookServiceClient.create_webhook, request).await?;
    show_secret(context, &format!("The signing secret of {}", webhook.name), &webhook.secret, &[], "/webhooks").await
}

async fn sign_out(PageContext { client, request, .. }: &PageContext<'_>) -> Result<Response> {
    let client = client.clone().in_tenant(None)?;
    let tokens = list!(client, TokenServiceClient.list_tokens, ListTokensRequest, tokens).await?;
    if let Some(ApiToken { id: token, .. }) = tokens.into_iter().find(|token| token.current) {
        call!(client, TokenServiceClient.revoke_token, RevokeTokenRequest { token }).await?;
    }
    Ok(Response::redirect(sign_in::PATH).with_session(request, None))
}

/// Shows a new secret. The page does not refresh, because the API returns the secret only once.
async fn show_secret(
    context: &PageContext<'_>,
    title: &str,
    secret: &str,
    warnings: &[String],
    back: &str,
) -> Result<Response> {
    let body = html! {
        p { "Copy it now. It is not shown again." }
        (widgets::copyable_command(secret))
        @for warning in warnings { p.warning { (widgets::sentence(warning)) } }
        p { a href=(context.link(back)) { "Done" } }
    };
    Ok(Response::html(layout::full_page(context, &Page { refresh_ms: None, ..Page::new(title, body) }).await?))
}

/// Reads the quota form. An empty field keeps that limit, and the word `unlimited` removes it.
fn parse_quota_change(form: &Fields) -> std::result::Result<Option<QuotaChange>, Invalid> {
    let is_lifted = |name| form.get(name).eq_ignore_ascii_case("unlimited");
    let limit = |name| if is_lifted(name) { None } else { form.non_empty(name) };
    let parse_count = |name| {
        limit(name)
            .map(str::parse)
            .transpose()
            .map_err(|_| invalid!("a number of GPUs must be a whole number, or unlimited"))
    };
    let gpus = parse_count("gpus")?;
    let spot_gpus = parse_count("spot")?;
    let disk_mib = limit("disk").map(parse_mib).transpose()?;
    Ok(Some(QuotaChange {
        set: Some(Amounts { gpus, spot_gpus, disk_mib, models: Vec::new() }),
        lift_gpus: is_lifted("gpus"),
        lift_spot_gpus: is_lifted("spot"),
        lift_disk: is_lifted("disk"),
    }))
}

/// Performs an action after which the user stays on the same page.
async fn apply_change(client: &Client, action: &str, form: &Fields) -> Result<()> {
    let text = |name| form.get(name).to_owned();
    let target = text("target");
    let name = text("name");
    let size_mib = || form.non_empty("size").map_or(Ok(0), parse_mib);
    let role = user::Role::from_str_name(&form.get("role").to_uppercase()).unwrap_or_default().into();
    macro_rules! send {
        ($service:ident . $method:ident, $request:expr) => {
            call!(client, $service.$method, $request).await.map(drop)
        };
    }
    match action {
        "start-vm" => send!(VmServiceClient.start_vm, StartVmRequest { vm: target, ..Default::default() }),
        "stop-vm" => send!(VmServiceClient.stop_vm, StopVmRequest { vm: target, force: false }),
        "suspend-vm" => send!(VmServiceClient.suspend_vm, SuspendVmRequest { vm: target }),
        "discard-vm-memory" => send!(VmServiceClient.stop_vm, StopVmRequest { vm: target, force: true }),
        "reboot-vm" => send!(VmServiceClient.reboot_vm, RebootVmRequest { vm: target }),
        "cancel-job" => send!(JobServiceClient.cancel_job, CancelJobRequest { job: target }),
        "delete-job" => send!(JobServiceClient.delete_job, DeleteJobRequest { job: target }),
        "create-volume" => send!(
            VolumeServiceClient.create_volume,
            CreateVolumeRequest { name, size_mib: size_mib()?, ..Default::default() }
        ),
        "delete-volume" => send!(VolumeServiceClient.delete_volume, DeleteVolumeRequest { volume: target }),
        "attach-volume" => send!(
            VolumeServiceClient.attach_volume,
            AttachVolumeRequest { volume: target, vm: text("vm"), path: text("path") }
        ),
        "detach-volume" => send!(VolumeServiceClient.detach_volume, DetachVolumeRequest { volume: target }),
        "create-share" => send!(
            ShareServiceClient.create_share,
            CreateShareRequest { name, size_mib: size_mib()?, ..Default::default() }
        ),
        "delete-share" => send!(ShareServiceClient.delete_share, DeleteShareRequest { share: target }),
        "add-key" => send!(SshKeyServiceClient.add_ssh_key, AddSshKeyRequest { name, public_key: text("key") }),
        "delete-key" => send!(SshKeyServiceClient.delete_ssh_key, DeleteSshKeyRequest { ssh_key: target }),
        "revoke-token" => send!(TokenServiceClient.revoke_token, RevokeTokenRequest { token: target }),
        "add-user" => send!(UserServiceClient.add_user, AddUserRequest { name, role }),
        "set-role" => send!(UserServiceClient.update_user, UpdateUserRequest { user: target, role }),
        "remove-user" => send!(UserServiceClient.remove_user, RemoveUserRequest { user: target }),
        "test-webhook" => send!(WebhookServiceClient.test_webhook, TestWebhookRequest { webhook: target }),
        "delete-webhook" => send!(WebhookServiceClient.delete_webhook, DeleteWebhookRequest { webhook: target }),
        "quarantine-gpu" => {
            send!(GpuServiceClient.quarantine_gpu, QuarantineGpuRequest { gpu: target, reason: String::new() })
        }
        "release-gpu" => send!(GpuServiceClient.release_gpu, ReleaseGpuRequest { gpu: target, forget_tenant: false }),
        "cordon-host" => send!(HostServiceClient.cordon_host, CordonHostRequest { host: target }),
        "uncordon-host" => send!(HostServiceClient.uncordon_host, UncordonHostRequest { host: target }),
        "delete-offer" => send!(OfferServiceClient.delete_offer, DeleteOfferRequest { offer: target }),
        "create-offer" => {
            let price = |name| form.non_empty(name).map(parse_money).transpose();
            let terms = Some(OfferTerms {
                price_micros: price("price")?,
                spot_floor_micros: price("floor")?,
                ..Default::default()
            });
            send!(OfferServiceClient.create_offer, CreateOfferRequest { pool: target, gpu: text("gpu"), terms })
        }
        "set-quota" => {
            let client = client.clone().in_tenant(Some(&target))?;
            let change = parse_quota_change(form)?;
            call!(client, QuotaServiceClient.set_tenant_quota, SetTenantQuotaRequest { change }).await.map(drop)
        }
        _ => Err(Status::not_found("there is no such action")),
    }
}
