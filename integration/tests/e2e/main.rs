//! The end-to-end tests, in one binary to keep the build short. Each test runs in a network namespace of its own.

mod api;
mod clients;
mod cluster;
mod console;
mod crashes;
mod daemon;
mod data_safety;
mod doctor;
mod full;
mod golden;
mod gpus;
mod guests;
mod guides;
mod images;
mod jobs;
mod kubernetes;
mod layers;
mod limits;
mod passthrough;
mod power_cut;
mod real_servers;
mod rentals;
mod scheduling;
mod simulated;
mod tenants;
mod with_kubernetes;
