//! The authorities that an end trusts, each with its own revocation lists.
//!
//! webpki picks a certificate's list by its issuer's name alone. A new authority often has the name
//! of the one that it replaces, so namesakes go in separate groups, and each group has a verifier.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, ServerName, SubjectPublicKeyInfoDer, TrustAnchor, UnixTime,
};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible, RootCertStore,
    SignatureScheme,
};
use webpki::{BorrowedCertRevocationList, CertRevocationList, RawPublicKeyEntity};

type List = CertificateRevocationListDer<'static>;

/// Authorities of which no two have the same name.
struct AuthorityGroup {
    roots: RootCertStore,
    lists: Vec<List>,
    /// The issuer and distribution point of each list.
    scopes: Vec<Vec<u8>>,
}

impl AuthorityGroup {
    fn authority_named(&self, name: &[u8]) -> Option<&TrustAnchor<'static>> {
        self.roots.roots.iter().find(|authority| *authority.subject == *name)
    }

    fn add_list(&mut self, list: &List, scope: &[u8]) -> Result<(), String> {
        // Only the first would be consulted, though the second is likely the newer.
        if self.scopes.iter().any(|other| other == scope) {
            return Err("it has two revocation lists of one authority; keep the newer".into());
        }
        self.scopes.push(scope.to_vec());
        self.lists.push(list.clone());
        Ok(())
    }
}

/// Checks the other end's chain, for a client or for a server.
#[derive(Debug)]
pub struct Authorities {
    algorithms: WebPkiSupportedAlgorithms,
    for_servers: Vec<Arc<WebPkiServerVerifier>>,
    for_clients: Vec<Arc<dyn ClientCertVerifier>>,
}

impl Authorities {
    /// An error is a fault of the lists.
    pub fn new(roots: RootCertStore, lists: &[List], provider: &Arc<CryptoProvider>) -> Result<Self, String> {
        let algorithms = provider.signature_verification_algorithms;
        let mut groups = separate_namesakes(roots);
        for list in lists {
            give_to_its_signer(list, &mut groups, &algorithms)?;
        }
        let (mut for_servers, mut for_clients) = (Vec::new(), Vec::new());
        for AuthorityGroup { roots, lists, .. } in groups {
            let roots = Arc::new(roots);
            let servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone());
            let servers = servers.with_crls(lists.clone()).allow_unknown_revocation_status();
            for_servers.push(servers.build().map_err(|cause| cause.to_string())?);
            let clients = WebPkiClientVerifier::builder_with_provider(roots, provider.clone());
            let clients = clients.with_crls(lists).allow_unknown_revocation_status();
            for_clients.push(clients.build().map_err(|cause| cause.to_string())?);
        }
        Ok(Self { algorithms, for_servers, for_clients })
    }
}

fn separate_namesakes(roots: RootCertStore) -> Vec<AuthorityGroup> {
    let mut groups: Vec<AuthorityGroup> = Vec::new();
    for authority in roots.roots {
        match groups.iter_mut().find(|group| group.authority_named(&authority.subject).is_none()) {
            Some(group) => group.roots.roots.push(authority),
            None => {
                let roots = RootCertStore { roots: vec![authority] };
                groups.push(AuthorityGroup { roots, lists: Vec::new(), scopes: Vec::new() });
            }
        }
    }
    groups
}

/// A group with no authority of the issuer's name gets the list too: it may be an intermediate's.
fn give_to_its_signer(
    list: &List,
    groups: &mut [AuthorityGroup],
    algorithms: &WebPkiSupportedAlgorithms,
) -> Result<(), String> {
    let parsed = BorrowedCertRevocationList::from_der(list)
        .map(CertRevocationList::from)
        .map_err(|cause| format!("a revocation list must be of version 2, with a CRL number ({cause})"))?;
    let scope = [parsed.issuer(), parsed.issuing_distribution_point().unwrap_or_default()].concat();
    let (mut has_namesake, mut has_signer) = (false, false);
    for group in groups {
        if let Some(authority) = group.authority_named(parsed.issuer()) {
            has_namesake = true;
            if !has_signed(authority, list, algorithms) {
                continue;
            }
            has_signer = true;
        }
        group.add_list(list, &scope)?;
    }
    // It may be damaged, and then to leave it out would let revoked certificates in.
    if has_namesake && !has_signer {
        return Err("a revocation list is not signed by the authority that it names; \
                    if that authority was replaced, take the old one's list out"
            .into());
    }
    Ok(())
}

fn has_signed(authority: &TrustAnchor<'_>, list: &List, algorithms: &WebPkiSupportedAlgorithms) -> bool {
    let parts = yasna::parse_der(list, |list| {
        list.read_sequence(|fields| {
            let (body, _algorithm) = (fields.next().read_der()?, fields.next().read_der()?);
            Ok((body, fields.next().read_bitvec_bytes()?.0))
        })
    });
    // An anchor keeps the fields of its key without the sequence around them.
    let key = SubjectPublicKeyInfoDer::from(yasna::construct_der(|key| {
        key.write_sequence(|fields| fields.next().write_der(&authority.subject_public_key_info))
    }));
    let (Ok((body, signature)), Ok(key)) = (parts, RawPublicKeyEntity::try_from(&key)) else { return false };
    algorithms.all.iter().any(|&algorithm| key.verify_signature(algorithm, &body, &signature).is_ok())
}

/// Whether the error says only that the chain is not from this group.
fn is_of_a_stranger(error: &Error) -> bool {
    matches!(
        error,
        Error::InvalidCertificate(
            CertificateError::UnknownIssuer
                | CertificateError::BadSignature
                | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. }
        )
    )
}

/// The verdict of the first group that signed the chain.
fn first_verdict<T>(verdicts: impl Iterator<Item = Result<T, Error>>) -> Result<T, Error> {
    let mut refusal = CertificateError::UnknownIssuer.into();
    for verdict in verdicts {
        match verdict {
            Err(error) if is_of_a_stranger(&error) => refusal = error,
            _ => return verdict,
        }
    }
    Err(refusal)
}

/// What the two traits have in common. Only TLS 1.3 is offered.
macro_rules! handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Authorities {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let groups = self.for_servers.iter();
        first_verdict(groups.map(|group| group.verify_server_cert(own, intermediates, name, ocsp, now)))
    }

    handshake_signatures!();
}

impl ClientCertVerifier for Authorities {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        first_verdict(self.for_clients.iter().map(|group| group.verify_client_cert(own, intermediates, now)))
    }

    handshake_signatures!();
}
