//! Signing in. A one-time link or an API token is traded for a session, so the cookie never holds a lasting credential.
//!
//! A session is itself an API token. It therefore works at every controller, is revoked like any other token, and gives
//! the console no rights of its own.

use gpucloud_api::v1::CreateSessionRequest;
use gpucloud_api::v1::token_service_client::TokenServiceClient;
use gpucloud_client::{Channel, Client, call};
use http::StatusCode;
use maud::html;
use tonic::Code;

use crate::web::{KEY_FIELD, Request, Response, split_session, url};
use crate::{layout, widgets};

pub const PATH: &str = "/sign-in";

pub fn form(request: &Request, problem: &str) -> Response {
    let tenant = request.query.get("tenant");
    let back = if request.is_post || request.query.non_empty("code").is_some() || request.path == PATH {
        "/"
    } else {
        &request.path
    };
    Response::html(layout::bare_page(
        "Sign in",
        problem,
        html! {
            // When an address was typed or reloaded, it lacks the session's key, but the script still has the key.
            @let can_resume = request.cookie().is_some() && request.session().is_none() && back == request.path;
            p data-resume[can_resume] { "To sign in, run this in a terminal:" }
            (widgets::copyable_command("gcloudctl console"))
            form.stack method="post" action=(PATH) data-plain {
                input type="hidden" name="back" value=(url(back, &[("tenant", tenant)]));
                label {
                    "Or paste a token"
                    input type="password" name="token" required autocomplete="off" placeholder="gpc1_…";
                }
                button.primary { "Sign in" }
            }
        },
    ))
}

async fn start_session(channel: Channel, request: &Request, token: &str, back: &str) -> Response {
    let create_session = async {
        let client = Client::with_channel(channel, token)?;
        call!(client, TokenServiceClient.create_session, CreateSessionRequest { as_link: false }).await
    };
    match create_session.await {
        Ok(session) => {
            let (cookie, key) = split_session(&session.token);
            let separator = if back.contains('?') { '&' } else { '?' };
            let back = if back.starts_with('/') { back } else { "/" };
            Response::redirect(&format!("{back}{separator}{KEY_FIELD}={key}")).with_session(request, Some(cookie))
        }
        Err(refusal) if refusal.code() == Code::Unauthenticated && !request.is_post => {
            form(request, "This link has been used, or is more than five minutes old.")
                .with_status(StatusCode::UNAUTHORIZED)
        }
        Err(refusal) => form(request, refusal.message()).with_status(StatusCode::UNAUTHORIZED),
    }
}

pub async fn handle_link(channel: Channel, request: &Request) -> Response {
    let code = request.query.get("code");
    let back = url("/", &[("tenant", request.query.get("tenant"))]);
    if !request.is_cross_site() {
        return start_session(channel, request, code, &back).await;
    }
    // The user must confirm, or another site could sign them in as somebody else without their noticing.
    Response::html(layout::bare_page(
        "Sign in",
        "",
        html! {
            p { "You have followed this link from another site. Sign in only if you created the link yourself." }
            form method="post" action=(PATH) data-plain {
                input type="hidden" name="back" value=(back);
                input type="hidden" name="token" value=(code);
                button.primary { "Sign in" }
            }
        },
    ))
}

pub async fn handle_form(channel: Channel, request: &Request) -> Response {
    start_session(channel, request, request.form.get("token"), request.form.get("back")).await
}
