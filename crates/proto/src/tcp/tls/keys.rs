//! Who may speak TLS to a rank: whoever has read its record.
//!
//! The record holds the seed of an Ed25519 key. Both ends of a connection sign with the acceptor's
//! key and accept no other, as a raw public key (RFC 7250), so there are no certificates.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, ring, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error};
use rustls::{ServerConfig, SignatureScheme};

use crate::tcp::record::Seed;

/// What comes before the seed in the PKCS #8 form of an Ed25519 key (RFC 8410, section 7).
const PKCS8: &[u8; 16] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

#[derive(Debug)]
struct Key {
    pair: Arc<CertifiedKey>,
    provider: Arc<CryptoProvider>,
}

impl Key {
    fn new(seed: &Seed) -> Result<Arc<Self>, Error> {
        let private = ring::sign::any_eddsa_type(&[&PKCS8[..], seed].concat().into())?;
        let public = private.public_key().ok_or(CertificateError::BadEncoding)?.to_vec();
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, as docs/tcp.md says")]
        let provider = CryptoProvider {
            cipher_suites: vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256],
            kx_groups: vec![ring::kx_group::X25519],
            ..ring::default_provider()
        };
        let pair = Arc::new(CertifiedKey::new(vec![public.into()], private));
        Ok(Arc::new(Self { pair, provider: Arc::new(provider) }))
    }

    fn expect(&self, shown: &CertificateDer) -> Result<(), Error> {
        let is_it = *shown == self.pair.cert[0];
        is_it.then_some(()).ok_or(CertificateError::UnknownIssuer.into())
    }
}

pub fn client(seed: &Seed) -> Result<ClientConfig, Error> {
    let key = Key::new(seed)?;
    let mut config = ClientConfig::builder_with_provider(key.provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(key.clone())
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
            key.pair.clone(),
        )));
    (config.resumption, config.enable_sni) = (Resumption::disabled(), false);
    Ok(config)
}

pub fn server(seed: &Seed) -> Result<ServerConfig, Error> {
    let key = Key::new(seed)?;
    let mut config = ServerConfig::builder_with_provider(key.provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(key.clone())
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key.pair.clone())));
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// The methods that the verifiers of both ends have.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let (public, algorithms) =
                (&self.pair.cert[0], &self.provider.signature_verification_algorithms);
            verify_tls13_signature_with_raw_key(
                message,
                &public.as_ref().into(),
                signed,
                algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Key {
    verify_signatures!();

    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.expect(shown).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for Key {
    verify_signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.expect(shown).map(|()| ClientCertVerified::assertion())
    }
}
