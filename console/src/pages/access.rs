//! The Access page, with SSH keys, tokens and members, and the Webhooks page.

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
use crate::context::PageContext;
use crate::{Result, cells, widgets};

fn ssh_keys_section(context: &PageContext, keys: &[SshKey]) -> Markup {
    let row = |key: &SshKey| {
        let question = format!("Remove the key {} from all of your VMs?", key.name);
        let remove = context.confirm_button("delete-key", &key.id, "Remove", &question);
        cells![key.name, html! { code { (key.fingerprint) } }, widgets::relative_time(key.create_time), remove]
    };
    let if_empty = "You have no key. gcloudctl adds one when you first log in to a VM.";
    let fields = html! {
        (widgets::text_input("Name", "name", "laptop", false))
        (widgets::text_input("Public key", "key", "ssh-ed25519 AAAA…", true))
    };
    html! {
        h2 { "Your SSH keys" }
        (widgets::table(["Name", "Fingerprint", "Added", ""], keys.iter().map(row), if_empty))
        @if context.is_member() { (context.form("add-key", "Add a key", fields)) }
    }
}

/// Renders a dropdown of the other users. The field `user` also offers the signed-in user, with an empty value.
fn user_dropdown(label: &str, name: &str, context: &PageContext, users: &[User]) -> Markup {
    html! {
        label { (label) select name=(name) {
            @if name == "user" { option value="" { (context.status.user) } }
            @for user in users.iter().filter(|user| user.name != context.status.user) {
                option id={ (name) "-" (user.id) } { (user.name) }
            }
        } }
    }
}

fn tokens_section(context: &PageContext, tokens: &[ApiToken], users: &[User]) -> Markup {
    let row = |token: &ApiToken| {
        let id = html! {
            code { (token.id) }
            (widgets::tag(token.kind() != Kind::Unspecified, &token.kind().as_str_name().to_lowercase()))
            (widgets::tag(token.current, "in use"))
        };
        let expiry =
            html! { @if token.expire_time.is_some() { (widgets::relative_time(token.expire_time)) } @else { "never" } };
        let question = format!("Revoke the token {}, and end its sessions?", token.id);
        let revoke =
            html! { @if !token.current { (context.confirm_button("revoke-token", &token.id, "Revoke", &question)) } };
        cells![id, token.user, token.note, expiry, revoke]
    };
    let if_empty = "No member of this tenant has a token. Create one below.";
    html! {
        h2 { "Tokens" }
        (widgets::table(["Id", "User", "Note", "Expires", ""], tokens.iter().map(row), if_empty))
        form.row method="post" action=(context.action_url("create-token")) data-plain {
            (context.post_fields())
            @if context.is_admin() { (user_dropdown("For", "user", context, users)) }
            (widgets::text_input("Note", "note", "what the token is for", false))
            button { "Create a token" }
        }
    }
}

fn members_section(context: &PageContext, users: &[User]) -> Markup {
    let row = |user: &User| {
        let may_remove = context.is_admin() && user.name != context.status.user;
        let question = format!("Remove {} from {}? Their VMs and storage are kept.", user.name, user.tenant);
        let remove =
            html! { @if may_remove { (context.confirm_button("remove-user", &user.id, "Remove", &question)) } };
        cells![user.name, user.role().as_str_name().to_lowercase(), remove]
    };
    let if_empty = "This tenant has no member. Add one below, and then create a token for them.";
    let role =
        html! { label { "Role" select name="role" { option { "member" } option { "viewer" } option { "admin" } } } };
    let add_fields = html! { (widgets::text_input("Name", "name", "", true)) (role) };
    let change_fields = html! { (user_dropdown("Member", "target", context, users)) (role) };
    html! {
        h2 { "Members" }
        (widgets::table(["Name", "Role", ""], users.iter().map(row), if_empty))
        @if context.is_admin() {
            (context.form("add-user", "Add a member", add_fields))
            @if users.iter().any(|user| user.name != context.status.user) {
                (context.form("set-role", "Change the role", change_fields))
            }
        }
    }
}

pub async fn page(context: &PageContext<'_>) -> Result<Page> {
    let ssh_keys = list!(context.client, SshKeyServiceClient.list_ssh_keys, ListSshKeysRequest, ssh_keys).await?;
    let tokens = list!(context.client, TokenServiceClient.list_tokens, ListTokensRequest, tokens).await?;
    let users = list!(context.client, UserServiceClient.list_users, ListUsersRequest, users).await?;
    let body = html! {
        section { (ssh_keys_section(context, &ssh_keys)) }
        section { (tokens_section(context, &tokens, &users)) }
        section { (members_section(context, &users)) }
    };
    Ok(Page::new("Access", body))
}

pub async fn webhooks_page(context: &PageContext<'_>) -> Result<Page> {
    let webhooks = list!(context.client, WebhookServiceClient.list_webhooks, ListWebhooksRequest, webhooks).await?;
    let row = |webhook: &Webhook| {
        let topics = html! { (Topic::names(webhook.topics())) (widgets::tag(webhook.whole_cloud, "whole cloud")) };
        let delivery = html! {
            (widgets::relative_time(webhook.delivery_time))
            @if !webhook.error.is_empty() { " " (widgets::state_badge("FAILED", &webhook.error)) }
        };
        let question = format!("Delete the webhook {}?", webhook.name);
        let buttons = html! {
            (context.button("test-webhook", &webhook.id, "Test")) " "
            (context.confirm_button("delete-webhook", &webhook.id, "Delete", &question))
        };
        cells![webhook.name, webhook.origin, topics, delivery, buttons]
    };
    let body = html! {
        (widgets::table(
            ["Name", "To", "On", "Last arrived", ""],
            webhooks.iter().map(row),
            "There is no webhook. Add one below, and the cloud sends your server a signed message for each event.",
        ))
        form.row method="post" action=(context.action_url("create-webhook")) data-plain {
            (context.post_fields())
            (widgets::text_input("Name", "name", "on-call", true))
            (widgets::text_input("URL", "url", "https://example.com/hook", true))
            @for topic in Topic::ALL {
                label.check { input type="checkbox" name="on" value=(topic.name()) checked; (topic.name()) }
            }
            button { "Add a webhook" }
        }
    };
    Ok(Page::new("Webhooks", body))
}
