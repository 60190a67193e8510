//! The context of one request from a user who has signed in: the API client, the user's role, and the links and forms
//! that carry the session. Pages offer only what the role allows, but the API alone enforces that.

use gpucloud_api::v1::cloud_service_client::CloudServiceClient;
use gpucloud_api::v1::user::Role;
use gpucloud_api::v1::{CloudStatus, GetStatusRequest};
use gpucloud_client::{Channel, Client, call};
use gpucloud_common::ids;
use gpucloud_common::money::format_money;
use maud::{Markup, html};
use tonic::Status;

use crate::Result;
use crate::web::{KEY_FIELD, Request, url};

pub struct PageContext<'a> {
    pub request: &'a Request,
    /// A client that acts in the tenant of `status`.
    pub client: Client,
    pub status: CloudStatus,
    /// The tenant that the URL names, if any. It is in the URL so that each browser tab can show another tenant.
    chosen_tenant: &'a str,
}

impl<'a> PageContext<'a> {
    pub async fn authenticate(channel: Channel, request: &'a Request) -> Result<Self> {
        let client = Client::with_channel(channel, &request.session().ok_or_else(|| Status::unauthenticated(""))?)?;
        let client = client.in_tenant(request.query.non_empty("tenant"))?;
        let status = call!(client, CloudServiceClient.get_status, GetStatusRequest {}).await?;
        Ok(Self {
            request,
            client: client.in_tenant(Some(&status.tenant))?,
            status,
            chosen_tenant: request.query.get("tenant"),
        })
    }

    pub fn is_operator(&self) -> bool {
        self.status.role() == Role::Operator
    }

    pub fn is_admin(&self) -> bool {
        self.is_operator() || self.status.role() == Role::Admin
    }

    pub fn is_member(&self) -> bool {
        self.status.role() != Role::Viewer
    }

    pub fn may_change(&self, owner: &str) -> bool {
        self.is_admin() || (self.is_member() && owner == self.status.user)
    }

    pub fn format_money(&self, micros: i64) -> String {
        format_money(micros, &self.status.currency)
    }

    /// Formats money to the cent. An amount below one cent keeps two more digits, so that it does not show as zero.
    pub fn format_money_rounded(&self, micros: i64) -> String {
        let step = if micros.abs() < 10_000 { 100 } else { 10_000 };
        self.format_money(micros.saturating_add(micros.signum() * step / 2) / step * step)
    }

    pub fn link(&self, path: &str) -> String {
        self.link_with_query(path, &[])
    }

    pub fn link_with_query(&self, path: &str, query: &[(&str, &str)]) -> String {
        url(path, &[query, &[("tenant", self.chosen_tenant), self.key()]].concat())
    }

    pub fn link_in_tenant(&self, tenant: &str, path: &str) -> String {
        url(path, &[("tenant", tenant), self.key()])
    }

    fn key(&self) -> (&str, &str) {
        (KEY_FIELD, self.request.query.get(KEY_FIELD))
    }

    /// Renders the hidden fields that a GET form needs, because a browser drops the query of such a form's action.
    pub fn get_form_fields(&self) -> Markup {
        html! {
            @if !self.chosen_tenant.is_empty() { input type="hidden" name="tenant" value=(self.chosen_tenant); }
            input type="hidden" name=(KEY_FIELD) value=(self.key().1);
        }
    }

    /// Returns a gcloudctl command that acts in the same tenant as this page.
    pub fn cli_command(&self, arguments: &str) -> String {
        let tenant =
            if self.chosen_tenant.is_empty() { String::new() } else { format!(" --tenant {}", self.status.tenant) };
        format!("gcloudctl {arguments}{tenant}")
    }

    /// Renders the hidden fields that every POST form needs.
    pub fn post_fields(&self) -> Markup {
        // The script sets its own nonce. A refresh gets none, so that an unchanged page keeps its ETag.
        let nonce = if self.request.is_refresh() { String::new() } else { hex::encode(ids::random::<16>()) };
        html! {
            input type="hidden" name="nonce" value=(nonce);
            input type="hidden" name="csrf" value=(self.request.csrf());
            input type="hidden" name="back" value=(self.link(&self.request.path));
        }
    }

    pub fn action_url(&self, name: &str) -> String {
        self.link(&format!("/do/{name}"))
    }

    /// Renders a form with a row of fields and a button.
    pub fn form(&self, action: &str, button: &str, fields: Markup) -> Markup {
        html! {
            form.row method="post" action=(self.action_url(action)) {
                (self.post_fields())
                (fields)
                button { (button) }
            }
        }
    }

    pub fn button(&self, action: &str, target: &str, label: &str) -> Markup {
        self.confirm_button(action, target, label, "")
    }

    /// Renders a button that asks `question` first, unless that is empty. The form's id keeps a refresh from turning
    /// the button into another object's button.
    pub fn confirm_button(&self, action: &str, target: &str, label: &str, question: &str) -> Markup {
        let question = if question.is_empty() { None } else { Some(question) };
        html! {
            form.inline id={ (action) "-" (target) } method="post" action=(self.action_url(action))
                data-confirm=[question] {
                (self.post_fields())
                input type="hidden" name="target" value=(target);
                button.risky[question.is_some()] { (label) }
            }
        }
    }
}
