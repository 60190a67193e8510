//! The web console, which every controller serves on its API port.
//!
//! [`handle`] answers one HTTP request. It calls the public API with the user's own token, so the console has no rights
//! of its own. `pages/` renders the answers to GET requests, and `actions.rs` handles forms.
//!
//! Pages are rendered on the server with maud, whose templates are checked at compile time and escape their values.
//! `assets/console.js` keeps a page current by asking for it again, so there is only one way to render.

mod actions;
mod context;
mod layout;
mod pages;
mod sign_in;
mod web;
mod widgets;

use std::pin::Pin;

use context::PageContext;
use gpucloud_api::SIGN_IN_LINK_PATH;
use gpucloud_client::Channel;
use http::StatusCode;
use tonic::body::Body;
use tonic::{Code, Status};
use web::{Request, Response};

type Result<T> = std::result::Result<T, Status>;

/// How a request reached the controller.
#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Tls,
    /// Plain HTTP between two loopback addresses.
    Loopback,
    /// Plain HTTP from or to any other address, which is refused.
    Plain,
}

/// Answers one request from a browser. `channel` leads to the API.
pub fn handle(
    channel: Channel,
    transport: Transport,
    request: http::Request<Body>,
) -> Pin<Box<dyn Future<Output = http::Response<Body>> + Send>> {
    Box::pin(async move {
        let response = match Request::read(transport, request).await {
            Ok(request) => route(channel, &request).await.with_etag(&request),
            Err(refusal) => error_response(None, &refusal),
        };
        response.finish()
    })
}

async fn route(channel: Channel, request: &Request) -> Response {
    match (request.path.as_str(), request.is_post) {
        ("/console.css", false) => Response::new("text/css", include_str!("../assets/console.css")),
        ("/console.js", false) => Response::new("text/javascript", include_str!("../assets/console.js")),
        ("/icon.svg", false) => Response::new("image/svg+xml", include_str!("../assets/icon.svg")),
        (SIGN_IN_LINK_PATH, false) => sign_in::handle_link(channel, request).await,
        (sign_in::PATH, true) => sign_in::handle_form(channel, request).await,
        (sign_in::PATH, false) => sign_in::form(request, ""),
        _ => match PageContext::authenticate(channel, request).await {
            Ok(context) => serve(&context).await.unwrap_or_else(|failure| error_response(Some(&context), &failure)),
            Err(refusal) if refusal.code() == Code::Unauthenticated => {
                let problem = if request.session().is_some() { "Your session has ended." } else { "" };
                sign_in::form(request, problem).with_status(StatusCode::UNAUTHORIZED)
            }
            Err(refusal) => error_response(None, &refusal),
        },
    }
}

async fn serve(context: &PageContext<'_>) -> Result<Response> {
    if context.request.is_post {
        return actions::run(context).await;
    }
    let page = pages::render(context).await?;
    let html = if context.request.is_refresh() {
        layout::main_content(&page)
    } else {
        layout::full_page(context, &page).await?
    };
    Ok(Response::html(html))
}

fn error_response(context: Option<&PageContext>, failure: &Status) -> Response {
    let (http_status, _) = gpucloud_client::web::http_status_of(failure.code());
    Response::html(layout::error_page(context, failure)).with_status(http_status)
}
