//! Handlers for the audit trail, and for the webhooks that follow it.

mod event;
mod webhook;
