//! An answer with an `ETag`.

use axum::{
    Json,
    http::header,
    response::{AppendHeaders, IntoResponse, Response},
};
use serde::Serialize;

/// What is being deleted has no ETag.
pub struct Tagged<T>(pub Option<String>, pub T);

impl<T: Serialize> IntoResponse for Tagged<T> {
    fn into_response(self) -> Response {
        (AppendHeaders(self.0.map(|etag| (header::ETAG, format!("\"{etag}\"")))), Json(self.1)).into_response()
    }
}
