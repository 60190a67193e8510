//! Keys, tokens, members and webhooks.

use gpucloud_api::v1::api_token::Kind;
use gpucloud_api::v1::ssh_key_service_client::SshKeyServiceClient;
use gpucloud_api::v1::token_service_client::TokenServiceClient;
use gpucloud_api::v1::user_service_client::UserServiceClient;
use gpucloud_api::v1::webhook::Topic;
use gpucloud_api::v1::webhook_service_client::WebhookServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::list;
use maud::{Markup, html};

use super::Page;
use crate::visit::Visit;
use crate::{Result, cells, parts};

fn keys(visit: &Visit, all: &[SshKey]) -> Markup {
    let row = |it: &SshKey| {
        let remove = visit.risky_button(
            "delete-key",
            &it.id,
            "Remove",
            &format!("Remove the key {} from all of your VMs?", it.name),
        );
        cells![it.name, html! { code { (it.fingerprint) } }, parts::relative(it.create_time), remove]
    };
    let fields = html! { (parts::input("Name", "name", "laptop", false)) (parts::input("Public key", "key", "ssh-ed25519 AAAA…", true)) };
    html! {
        h2 { "Your SSH keys" }
        (parts::table(["Name", "Fingerprint", "Added", ""], all.iter().map(row), "You have no key. gcloudctl adds one when you first log in to a VM."))
        @if visit.is_member() { (visit.form("add-key", "Add a key", fields)) }
    }
}

fn user_choice(label: &str, name: &str, visit: &Visit, users: &[User]) -> Markup {
    html! {
        label { (label) select name=(name) {
            @if name == "user" { option value="" { (visit.status.user) } }
            @for user in users.iter().filter(|it| it.name != visit.status.user) { option id={ (name) "-" (user.id) } { (user.name) } }
        } }
    }
}

fn tokens(visit: &Visit, all: &[ApiToken], users: &[User]) -> Markup {
    let row = |it: &ApiToken| {
        let id = html! { code { (it.id) } (parts::tag(it.kind() != Kind::Unspecified, &it.kind().as_str_name().to_lowercase())) (parts::tag(it.current, "in use")) };
        let expiry = if it.expire_time.is_some() {
            parts::relative(it.expire_time)
        } else {
            html! { "never" }
        };
        let revoke = html! { @if !it.current { (visit.risky_button("revoke-token", &it.id, "Revoke", &format!("Revoke {}, and end its sessions?", it.id))) } };
        cells![id, it.user, it.note, expiry, revoke]
    };
    html! {
        h2 { "Tokens" }
        (parts::table(["Id", "User", "Note", "Expires", ""], all.iter().map(row), "No member of this tenant has a token. Create one below."))
        form.row method="post" action=(visit.action("create-token")) data-plain {
            (visit.proof())
            @if visit.is_admin() { (user_choice("For", "user", visit, users)) }
            (parts::input("Note", "note", "what it is for", false))
            button { "Create a token" }
        }
    }
}

fn members(visit: &Visit, all: &[User]) -> Markup {
    let row = |it: &User| {
        let may_remove = visit.is_admin() && it.name != visit.status.user;
        let question = format!("Remove {} from {}? What it owns stays.", it.name, it.tenant);
        cells![
            it.name,
            it.role().as_str_name().to_lowercase(),
            html! { @if may_remove { (visit.risky_button("remove-user", &it.id, "Remove", &question)) } }
        ]
    };
    let role =
        html! { label { "Role" select name="role" { option { "member" } option { "viewer" } option { "admin" } } } };
    html! {
        h2 { "Members" }
        (parts::table(["Name", "Role", ""], all.iter().map(row), "This tenant has no member. Add one below, and create a token for it."))
        @if visit.is_admin() {
            (visit.form("add-user", "Add a member", html! { (parts::input("Name", "name", "", true)) (role) }))
            @if all.iter().any(|it| it.name != visit.status.user) {
                (visit.form("set-role", "Change the role", html! { (user_choice("Member", "target", visit, all)) (role) }))
            }
        }
    }
}

pub async fn page(visit: &Visit<'_>) -> Result<Page> {
    let ssh_keys = list!(visit.client, SshKeyServiceClient.list_ssh_keys, ListSshKeysRequest, ssh_keys).await?;
    let issued = list!(visit.client, TokenServiceClient.list_tokens, ListTokensRequest, tokens).await?;
    let users = list!(visit.client, UserServiceClient.list_users, ListUsersRequest, users).await?;
    let body = html! { section { (keys(visit, &ssh_keys)) } section { (tokens(visit, &issued, &users)) } section { (members(visit, &users)) } };
    Ok(Page::new("Access", body))
}

pub async fn webhooks(visit: &Visit<'_>) -> Result<Page> {
    let all = list!(visit.client, WebhookServiceClient.list_webhooks, ListWebhooksRequest, webhooks).await?;
    let row = |it: &Webhook| {
        let topics = html! { (Topic::names(it.topics())) (parts::tag(it.whole_cloud, "whole cloud")) };
        let delivery = html! { (parts::relative(it.delivery_time)) @if !it.error.is_empty() { " " (parts::state("FAILED", &it.error)) } };
        let delete =
            visit.risky_button("delete-webhook", &it.id, "Delete", &format!("Delete the webhook {}?", it.name));
        cells![
            it.name,
            it.origin,
            topics,
            delivery,
            html! { (visit.button("test-webhook", &it.id, "Test")) " " (delete) }
        ]
    };
    let body = html! {
        (parts::table(
            ["Name", "To", "On", "Last arrived", ""],
            all.iter().map(row),
            "There is no webhook. Add one below, and your server hears of these events in signed messages.",
        ))
        form.row method="post" action=(visit.action("create-webhook")) data-plain {
            (visit.proof())
            (parts::input("Name", "name", "on-call", true))
            (parts::input("URL", "url", "https://example.com/hook", true))
            @for topic in Topic::ALL { label.check { input type="checkbox" name="on" value=(topic.name()) checked; (topic.name()) } }
            button { "Add a webhook" }
        }
    };
    Ok(Page::new("Webhooks", body))
}
