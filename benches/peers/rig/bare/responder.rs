//! Auth callouts: claimward's own code for the request and the two JWTs, and nothing around it.

use std::{cell::OnceCell, collections::HashSet, fs, sync::Arc};

use async_nats::ConnectOptions;
use futures_util::StreamExt;

use super::READY;
use crate::{
    Result,
    claims::{AccountSeed, AuthRequest, CurveSeed, NewUser, Permissions, Presented},
};

/// It reads the same files as the responder in Go.
pub async fn serve(url: &str, sealed: bool) -> Result {
    let seed = |name| Result::Ok(AccountSeed::read(&fs::read_to_string(name)?)?);
    let (issuer, tenant) = (seed("callout.nk")?, seed("tenant.nk")?);
    let xkey = Some(CurveSeed::read(&fs::read_to_string("callout.xk")?)?).filter(|_| sealed);
    let tokens: HashSet<String> = fs::read_to_string("tokens")?.lines().map(str::to_owned).collect();
    let client = ConnectOptions::with_credentials(&fs::read_to_string("callout.creds")?)?.connect(url).await?;
    let (mut requests, only_servers_key) = (client.subscribe("$SYS.REQ.USER.AUTH").await?, OnceCell::new());
    client.flush().await?;
    println!("{READY}");
    while let Some(message) = requests.next().await {
        let sender =
            message.headers.as_ref().and_then(|headers| headers.get("Nats-Server-Xkey")).map(|key| key.as_str());
        let shared_key =
            |ours: &CurveSeed, theirs| only_servers_key.get_or_init(|| Arc::new(ours.shared_key(theirs))).clone();
        let (request, shared_key) =
            AuthRequest::open(&message.payload, sender, xkey.as_ref(), shared_key, issuer.public())?;
        let (account, permissions) = (tenant.public().into(), &Permissions::default());
        let user = NewUser { key: request.user, account, name: "", permissions, expires_at: None };
        let is_known = matches!(&request.presented, Presented::Token(token) if tokens.contains(token.as_str()));
        let jwt = is_known.then(|| user.sign(&tenant, request.issued_at));
        let answer = request.answer(jwt.as_deref().ok_or("unknown token"), issuer.public(), &issuer, request.issued_at);
        let answer = match shared_key {
            Some(key) => key.seal(&answer),
            None => answer.into(),
        };
        client.publish(message.reply.ok_or("a request without a reply subject")?, answer.into()).await?;
    }
    Ok(())
}
